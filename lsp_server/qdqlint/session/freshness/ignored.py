"""The files and variables whose change leaves results fresh, unless the script was seen to read them."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path

from qdqlint.report.library_caches import library_caches
from qdqlint.report.scratch import SCRATCH_PREFIX

_TOOL_FOLDERS = f"""
    .git .hg .svn .jj  .tox .nox .pixi node_modules site-packages *.egg-info
    __pycache__ .*_cache .hypothesis .ipynb_checkpoints  .idea .vscode  {SCRATCH_PREFIX}*
"""
_TOOL_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta")
_FILES = """
    *.md *.rst *.pdf *.html *.ipynb readme readme.* license* changelog* notes.txt todo todo.txt
    *.log *.log.* log.txt *[._-]log.txt logs/*.txt *.out *.err events.out.tfevents.* wandb
    *.py *.pyi *.pyc  .git* .coverage .ds_store  .*.sw? *~ .#* #*#
    pyproject.toml *.sarif *.diff *.patch
"""
_VARIABLES = """
    _ PWD OLDPWD SHELL SHLVL SHELL_* PS? PROMPT PROMPT_COMMAND HISTFILE* HISTSIZE HISTCONTROL BASH_* ZSH ZSH_*
    *ZDOTDIR FISH_* STARSHIP_* DIRENV_* MAIL MOTD_* PATH MANPATH INFOPATH VIRTUAL_ENV* _OLD_VIRTUAL_* CONDA_*
    _CONDA_* _CE_* PYENV_* NVM_* PYTHONSTARTUP PYTHON_BASIC_REPL PYTHONUNBUFFERED

    TERM TERM_* TERMINFO* TERMINAL_* COLORTERM COLORFGBG COLUMNS LINES NO_COLOR FORCE_COLOR LS_COLORS LSCOLORS
    CLICOLOR* LESS LESSOPEN LESSCLOSE PAGER GIT_PAGER LC_TERMINAL* TMUX* STY WINDOW WINDOWID WT_* ITERM_*
    KITTY_* ALACRITTY_* WEZTERM_* GHOSTTY_* KONSOLE_* GNOME_* VTE_* GPG_TTY SSH_* DISPLAY WAYLAND_* XAUTHORITY
    DBUS_* DESKTOP_* *_DESKTOP GDK_* GIO_* GTK_* XDG_SESSION_* XDG_RUNTIME_DIR XDG_DATA_DIRS* XDG_CONFIG_DIRS*
    XDG_VTNR XDG_SEAT* XPC_* __CF* INVOCATION_ID JOURNAL_STREAM SYSTEMD_* WSL_*

    EDITOR VISUAL BROWSER GIT_ASKPASS GIT_EDITOR VSCODE_* ELECTRON_* CODE_SERVER_* NODE_OPTIONS NODE_EXEC_PATH
    APPLICATION_INSIGHTS_* *DEBUGPY* PYDEVD_* PYCHARM_* JETBRAINS_* NVIM* VIM VIMRUNTIME MYVIMRC INSIDE_EMACS
    EMACS* ZED_* HELIX_* QDQLINT*
"""
"""Those of shells, terminals and editors."""
_OUR_JSON = re.compile(
    rb'\{\s*"schema": \d+,\s*"script": |\{\s*"version": "2.1.0",.*"name": "qdqlint"', re.DOTALL
)


class _Patterns:
    """Shell patterns in any case. Most are a name, a start or an end, and need no costly regex."""

    def __init__(self, patterns: Sequence[str]) -> None:
        lowered = {each.lower() for each in patterns}
        self._names = set(filter(_is_literal, lowered))
        starts = {each for each in lowered if each.endswith("*") and _is_literal(each[:-1])}
        ends = {each for each in lowered if each.startswith("*") and _is_literal(each[1:])}
        self._starts, self._ends = tuple(each[:-1] for each in starts), tuple(each[1:] for each in ends)
        others = sorted(lowered - self._names - starts - ends)
        self._others = re.compile("|".join(map(fnmatch.translate, others)) or "(?!)")

    def match(self, text: str) -> bool:
        text = text.lower()
        is_plain = text in self._names or text.startswith(self._starts) or text.endswith(self._ends)
        return is_plain or bool(self._others.match(text))


def _is_literal(pattern: str) -> bool:
    return {"*", "?", "["}.isdisjoint(pattern)


class IgnoredChanges:
    """Tells which changes do not count: by built-in lists, and by the `ignore-changes` setting."""

    def __init__(self, root: str, patterns: Sequence[str], cache: str) -> None:
        """`cache` is qdqlint's own folder."""
        self._root = os.path.join(root, "")
        paths = [
            each.replace("\\", "/").removeprefix("./").strip("/") for each in patterns if each[:1] != "$"
        ]
        self._tools = _Patterns(_TOOL_FOLDERS.split())
        self._files = _Patterns([*_FILES.split(), *paths])
        self._variables = _Patterns([*_VARIABLES.split(), *(x[1:] for x in patterns if x[:1] == "$")])
        self._caches = {os.path.realpath(cache), *library_caches(os.environ)}

    def is_tool_folder(self, path: str, is_folder: bool) -> bool:
        """Version control, a virtual environment or a cache."""
        return is_folder and (
            self._tools.match(os.path.basename(path))
            or path in self._caches
            or any(os.path.exists(os.path.join(path, mark)) for mark in _TOOL_FOLDER_MARKS)
        )

    def has_file(self, path: str, is_folder: bool) -> bool:
        relative = path.removeprefix(self._root).replace(os.sep, "/")
        if self._files.match(os.path.basename(path)) or self._files.match(relative):
            return True
        return self.is_tool_folder(path, is_folder) if is_folder else _is_our_output(path)

    def has_path(self, path: str) -> bool:
        """Also by a folder that it lies in."""
        folders = (str(each) for each in Path(path).parents if str(each).startswith(self._root))
        return self.has_file(path, os.path.isdir(path)) or any(self.has_file(each, True) for each in folders)

    def has_variable(self, name: str) -> bool:
        return self._variables.match(name)


def _is_our_output(path: str) -> bool:
    """A shell makes the file of `> baseline.json` before we start, so an empty one counts too."""
    with contextlib.suppress(OSError):
        if os.path.getsize(path) == 0:
            return True
        if path.endswith(".json") and os.path.isfile(path):
            with open(path, "rb") as file:
                return bool(_OUR_JSON.match(file.read(200)))
    return False
