"""An sshd of the test's own, on loopback, with its own keys, config and port."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time


@contextlib.contextmanager
def serving(folder):
    """Gives the words that log in to it."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert sshd, "sshd is missing; scripts/setup-system installs it"
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\n"
        f'HostKey "{folder}/host"\n'
        f'AuthorizedKeysFile "{folder}/user.pub"\n'
        "PidFile none\nStrictModes no\nUsePAM no\nAuthenticationMethods publickey\n"
    )
    (folder / "ssh_config").write_text(
        f"Host box\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f'IdentityFile "{folder}/user"\n'
        f'UserKnownHostsFile "{folder}/known_hosts"\n'
        "IdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
    )
    log = folder / "log"
    log.touch()
    server = subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log])
    try:
        deadline = time.monotonic() + 30
        while "Server listening" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield ["ssh", "-F", str(folder / "ssh_config"), "box"]
    finally:
        server.terminate()
        server.wait()
