"""Two hosts on this machine, each with its own network, host name, mounts and processes, and a cable between them."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support.launchers import SYSTEM_PATH, missing, need
from support.runs import Job

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}


class Host:
    """All that runs on it dies with its first process, which ends when the tests do, however they end."""

    def __init__(self, name, folder):
        self.name, self.address, self.folder = name, ADDRESSES[name], folder
        # As Debian has it: a host's own name leads to loopback.
        names = {other: "127.0.1.1" if other == name else address for other, address in ADDRESSES.items()}
        table = folder / f"{name}.hosts"
        table.write_text("127.0.0.1 localhost\n" + "".join(f"{address} {host}\n" for host, address in names.items()))
        boot = 'hostname "$0" && mount --bind "$1" /etc/hosts && ip link set lo up && echo up && read -r _'
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", boot, name, table],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PATH": SYSTEM_PATH},
        )
        if (answer := self._holder.stdout.readline().decode().strip()) != "up":
            missing(f"permission to make namespaces ({answer})")
        (self.init,) = psutil.Process(self._holder.pid).children()
        self._namespace = os.readlink(f"/proc/{self.init.pid}/ns/pid")

    def command(self, command, cwd=None):
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--pid", "--mount"]
        # A run in the tests' own process sets that variable to loopback.
        return [*enter, "env", "--unset=GLOO_SOCKET_IFNAME", f"--chdir={cwd or self.folder}", *map(str, command)]

    def run(self, *command, **environment):
        environment = os.environ | {"PATH": SYSTEM_PATH} | environment
        done = subprocess.run(self.command(command), env=environment, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, f"{command} failed on {self.name}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def start(self, command, log, cwd=None, **environment):
        environment = {"PATH": SYSTEM_PATH, "OMP_NUM_THREADS": "1"} | environment
        return Job(self.command(command, cwd or Path(log).parent), log, **environment)

    def ranks(self):
        """The live processes here that a launcher has given a rank."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == self._namespace and "RANK" in process.environ():
                    found.append(process)
        return found

    def power_off(self):
        with suppress(psutil.NoSuchProcess):
            self.init.kill()
        self._holder.communicate(timeout=120)


@contextmanager
def two_hosts(folder):
    need("ip", "unshare", "nsenter", root=True)
    with ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder))
            stack.callback(hosts[-1].power_off)
            # Held open, or a dead host would take the other's end of the cable, and its address, with it.
            stack.enter_context(open(f"/proc/{hosts[-1].init.pid}/ns/net", "rb"))
        # The cable's ends are made inside the hosts, so nothing has a name on this machine's own network.
        ends = [["eth0", "netns", str(host.init.pid)] for host in hosts]
        ip = shutil.which("ip", path=SYSTEM_PATH)
        subprocess.run([ip, "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]], check=True)
        for host in hosts:
            host.run("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        yield hosts
