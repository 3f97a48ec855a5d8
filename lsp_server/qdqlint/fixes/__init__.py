"""Which fixes to try, how each becomes an edit of the user's code, and what a trial says of its effect."""
