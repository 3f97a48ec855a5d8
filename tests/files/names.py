"""Names that torch allows for a module, and that mean something to one of our outputs."""

ODD_NAMES = (
    "it's \"a\" \\' \\",
    "a|b \\| `c` ``` *d* _e_ ~~f~~",
    "a\n::error::b\r\n# c\u2028d",
    "a::b,c=100%0A %s {0} {",
    "[a](https://b) \\[c](1) ![d] www.e f@g.h",
    "(a+)*?^$x$ $(bug) ):",
    "\x1b[2J\x1b]0;a\x07\x9b\x00\u202e",
    "</script><img src=x onerror=alert(1)>&amp;",
    "- größe 層 🙂",
)
