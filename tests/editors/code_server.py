"""VS Code with the built extension, served on loopback and shown in Chromium."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.editors.tools import PATIENCE_S, environment, extension, program
from tests.editors.workbench import Workbench

QUIET_SETTINGS = {
    "chat.disableAIFeatures": True,
    "extensions.autoCheckUpdates": False,
    "extensions.autoUpdate": False,
    "extensions.ignoreRecommendations": True,
    "files.autoSave": "off",
    "files.watcherExclude": {"**/.venv/**": True},
    "git.enabled": False,
    "remote.autoForwardPorts": False,
    "search.exclude": {"**/.venv": True},
    "telemetry.telemetryLevel": "off",
    "workbench.enableExperiments": False,
    # Or a step of the walkthrough takes the focus 250 ms late, and closes what its button has opened.
    "workbench.reduceMotion": "on",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
    "workbench.tips.enabled": False,
}
TRUSTING = {"security.workspace.trust.enabled": False}


@contextlib.contextmanager
def vscode(folder, home, settings, **page_options):
    """Opens `folder`. All that VS Code and qdqlint store goes under `home`."""
    user = home / "data" / "User"
    user.mkdir(parents=True)
    (user / "settings.json").write_text(json.dumps(QUIET_SETTINGS | settings))
    with _served(home) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(**{"viewport": {"width": 1400, "height": 900}} | page_options)
        page.set_default_timeout(PATIENCE_S * 1000)
        # Webviews are served by code-server too, so nothing needs another host.
        page.route(re.compile(r"^https://(?![^/]*vscode-resource)"), lambda route: route.abort())
        expect.set_options(timeout=PATIENCE_S * 1000)
        try:
            page.goto(f"{address}?folder={folder}")
            yield Workbench(page)
        finally:
            expect.set_options(timeout=None)
            page.screenshot(path=home / "last-seen.png")
            browser.close()


def stall_server(home, seconds):
    """Stops the language server of the window under `home` for a while, as a busy machine does."""
    (pid,) = _processes_with(f"\0-I\0{home}/extensions/")
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(seconds, os.kill, (pid, signal.SIGCONT)).start()


def _processes_with(arguments):
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):  # It has ended since.
            if arguments.encode() in file.read_bytes():
                yield int(file.parent.name)


@contextlib.contextmanager
def _served(home):
    code_server = program("code-server")
    command = [code_server, "--user-data-dir", home / "data", "--extensions-dir", home / "extensions"]
    env = environment(
        # conda-forge's launcher takes the first node on PATH, and needs its own.
        PATH=f"{os.path.dirname(code_server)}{os.pathsep}{os.environ['PATH']}",
        EXTENSIONS_GALLERY="{}",
        QDQLINT_CACHE_DIR=home / "cache",
        XDG_CONFIG_HOME=home / "config",
        XDG_DATA_HOME=home / "share",
    )
    subprocess.run([*command, "--install-extension", extension()], env=env, check=True, timeout=PATIENCE_S)

    command += ["--bind-addr", "127.0.0.1:0", "--auth", "none"]
    command += ["--disable-telemetry", "--disable-update-check", "--disable-proxy"]
    log = home / "code-server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        yield _address(process, log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _address(process, log):
    deadline = time.monotonic() + PATIENCE_S
    while process.poll() is None and time.monotonic() < deadline:
        if listening := re.search(r"listening on (http://127\.0\.0\.1:\d+/)", log.read_text()):
            return listening[1]
        time.sleep(0.1)
    raise RuntimeError(f"code-server did not start:\n{log.read_text()}")
