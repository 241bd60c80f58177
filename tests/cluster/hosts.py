"""Simulated hosts for a test cluster: Linux namespaces on a bridge with no external route."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.s3 import S3Server

ROOT = Path(__file__).parents[2]
HOME = "/tmp/home"  # the same path on every host, but not shared: each host has its own /tmp
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
REQUIRED_PROGRAMS = ["ip", "nsenter", "pgrep", "rsync", "ssh", "ssh-keygen", "sshd", "unshare"]
ADDRESSES = {
    "laptop": "10.77.0.2",
    "s3": "10.77.0.3",
    "head": "10.77.0.10",
    "worker1": "10.77.0.11",
    "worker2": "10.77.0.12",
}
DEFAULT_ENV_VARS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 * 2**20),
    "OMP_NUM_THREADS": "1",
    # A host must use this process's BLAS kernels, since tests compare their results bitwise.
    **{name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")},
}
SSHD_CONFIG = f"""
HostKey /tmp/etc/host_key
AuthorizedKeysFile {HOME}/.ssh/authorized_keys
PasswordAuthentication no
PidFile none
# The home is under /tmp, which anyone can write to.
StrictModes no
"""


def wait_until(condition, description, *, timeout_seconds):
    """Poll `condition()`, and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_seconds} s for {description}"
        time.sleep(0.2)
    return value


def _run_locally(*command):
    subprocess.run(list(map(str, command)), check=True, env={"PATH": PATH}, timeout=30)


def _create_namespaces(unshare_options, script):
    """Run `script` in new namespaces, and return the process that keeps them alive.

    That process exits when its standard input is closed, so it cannot outlive the test process.
    """
    process = subprocess.Popen(
        ["unshare", *unshare_options, "bash", "-ec", f"{script}\necho ready\nread -r || true"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={"PATH": PATH},
        start_new_session=True,
    )
    if process.stdout.readline() != b"ready\n":
        raise RuntimeError(f"could not set up namespaces: {process.communicate()[1].decode()}")
    return process


class Host:
    """A simulated machine. A test sees its /tmp at `tmp_directory`, and its HOME at `home`."""

    def __init__(self, name, directory, bridge_process):
        self.name = name
        self.address = ADDRESSES[name]
        self.bridge_process = bridge_process
        self.tmp_directory = directory / name
        self.home = self.tmp_directory / "home"
        self.env_vars = dict(DEFAULT_ENV_VARS)
        # These stay visible on the simulated host, even if they are under the real /tmp.
        self.shared_paths = [ROOT, Path(sys.prefix), Path(sys.base_prefix)]
        self.namespace_process = None
        self.background_processes = []

        (self.home / ".ssh").mkdir(parents=True)
        self.tmp_directory.chmod(0o1777)
        # Without this file, Ray queries the cloud metadata addresses to detect its provider.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.etc_directory = self.tmp_directory / "etc"
        self.etc_directory.mkdir()
        host_entries = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
        (self.etc_directory / "hosts").write_text(f"127.0.0.1 localhost\n{host_entries}")
        (self.etc_directory / "resolv.conf").touch()
        (self.etc_directory / "passwd").write_text(
            f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
        )
        self.export_env_vars({})

    def export_env_vars(self, env_vars):
        """Set environment variables for later commands, including those run through SSH."""
        self.env_vars |= env_vars
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in self.env_vars.items()]
        (self.home / ".profile").write_text("".join(lines))

    def enable_ssh(self, public_key_path):
        """From the next boot on, run an sshd that authorizes this key for root."""
        shutil.copy(public_key_path, self.home / ".ssh" / "authorized_keys")
        (self.etc_directory / "sshd_config").write_text(SSHD_CONFIG)
        _generate_ssh_key(self.etc_directory / "host_key")

    def power_on(self):
        """Boot the host. Files survive a `power_off`, but no process except sshd is restarted."""
        self.namespace_process = _create_namespaces(
            ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"],
            self._build_boot_script(),
        )
        unshare_pid = self.namespace_process.pid
        self.init_pid = int(Path(f"/proc/{unshare_pid}/task/{unshare_pid}/children").read_text())
        self.pid_namespace = Path(f"/proc/{self.init_pid}/ns/pid").readlink()
        # A fixed MAC address keeps the other hosts' ARP entries valid after a reboot.
        mac_address = f"02:00:00:00:00:{int(self.address.rpartition('.')[2]):02x}"
        peer_options = f"peer name eth0 address {mac_address} netns {self.init_pid}"
        self._run_ip_on_bridge(f"link add name {self.name} type veth {peer_options}")
        self._run_ip_on_bridge(f"link set dev {self.name} master bridge0 up")
        self.run_command("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            self.run_command("ip", "link", "set", "dev", device, "up")
        if (self.etc_directory / "sshd_config").exists():
            sshd = shutil.which("sshd", path=PATH)
            self.run_command(sshd, "-f", "/tmp/etc/sshd_config", "-E", "/tmp/sshd.log")

    def get_command_prefix(self, cwd=HOME):
        """Return the arguments to put before a command so that it runs on this host."""
        namespace_options = ["--net", "--mount", "--uts", "--pid"]
        return ["nsenter", f"--target={self.init_pid}", *namespace_options, "env", f"--chdir={cwd}"]

    def run_command(self, *command, cwd=HOME, env=None, timeout=120, check=True):
        """Run a command to completion. The result's `stdout` and `stderr` are text."""
        # Output goes to files, because a daemon that the command starts would keep a pipe open.
        stdout_path = self.tmp_directory / f"command-{time.monotonic_ns()}.out"
        stderr_path = stdout_path.with_suffix(".err")
        with stdout_path.open("w") as stdout_file, stderr_path.open("w") as stderr_file:
            process = self._spawn_process(command, cwd, env, stdout_file, stderr_file)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            check = True  # a timeout is always an error
        stdout = stdout_path.read_text(errors="replace")
        stderr = stderr_path.read_text(errors="replace")
        stdout_path.unlink()
        stderr_path.unlink()
        if check and process.returncode:
            raise AssertionError(
                f"{self.name}: {command} exited with {process.returncode}\n{stdout}\n{stderr}"
            )
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def start_command(self, *command, cwd=HOME, env=None, log_name="background.log"):
        """Start a command in a new process group, with its output in `tmp_directory / log_name`."""
        with (self.tmp_directory / log_name).open("a") as log_file:
            process = self._spawn_process(command, cwd, env, log_file, log_file)
        self.background_processes.append(process)
        return process

    def list_processes(self):
        """Return pid → command line of the host's live processes. Pids are valid for `os.kill`."""
        if not self.namespace_process:
            return {}
        command_lines = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # the process has exited
                if (entry / "ns" / "pid").readlink() == self.pid_namespace:
                    raw_line = (entry / "cmdline").read_bytes().replace(b"\0", b" ")
                    command_lines[int(entry.name)] = raw_line.decode(errors="replace").strip()
        return {pid: line for pid, line in command_lines.items() if line and pid != self.init_pid}

    def suspend_processes(self):
        """Send SIGSTOP to every process. Their connections stay open, but stop responding."""
        stopped_pids = set()
        # Repeat, since a process may have forked before it was stopped.
        while running_pids := self.list_processes().keys() - stopped_pids:
            _send_signal(running_pids, signal.SIGSTOP)
            stopped_pids |= running_pids

    def resume_processes(self):
        _send_signal(self.list_processes(), signal.SIGCONT)
        for process in self.background_processes:  # nsenter stops itself when its child stops
            process.send_signal(signal.SIGCONT)

    def power_off(self):
        """Simulate a power failure. The link is deleted first, so no peer gets a TCP reset."""
        if not self.namespace_process:
            return
        try:
            self._run_ip_on_bridge(f"link delete dev {self.name}")
        finally:
            _send_signal([self.init_pid], signal.SIGKILL)  # this kills the whole PID namespace
            for process in self.background_processes:
                process.send_signal(signal.SIGCONT)
                process.wait(30)
            self.namespace_process.communicate(timeout=30)
            self.namespace_process = None
            self.background_processes = []

    def _spawn_process(self, command, cwd, env, stdout_file, stderr_file):
        search_path = f"{Path(sys.prefix) / 'bin'}:{PATH}"
        base_env_vars = {"PATH": search_path, "HOME": HOME, "USER": "root", "LANG": "C.UTF-8"}
        return subprocess.Popen(
            [*self.get_command_prefix(cwd), *map(str, command)],
            env=base_env_vars | self.env_vars | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=stdout_file,
            stderr=stderr_file,
            start_new_session=True,
        )

    def _run_ip_on_bridge(self, arguments):
        """Run `ip` in the bridge's network namespace."""
        target_option = f"--target={self.bridge_process.pid}"
        _run_locally("nsenter", target_option, "--net", "ip", *arguments.split())

    def _build_boot_script(self):
        commands = [["hostname", self.name]]
        for name in ("hosts", "resolv.conf", "passwd"):
            commands.append(["mount", "--bind", self.etc_directory / name, f"/etc/{name}"])
        for path in self.shared_paths:
            if path.is_relative_to("/tmp"):
                mount_point = self.tmp_directory / path.relative_to("/tmp")
                commands += [["mkdir", "-p", mount_point], ["mount", "--bind", path, mount_point]]
        commands.append(["mount", "--rbind", self.tmp_directory, "/tmp"])
        commands += [["mount", "-t", "tmpfs", "tmpfs", path] for path in ("/dev/shm", "/run")]
        commands.append(["mkdir", "/run/sshd"])
        return "\n".join(shlex.join(map(str, command)) for command in commands)


@dataclass(frozen=True)
class Network:
    laptop: Host
    head: Host
    workers: tuple[Host, Host]
    storage: Host
    """The host that runs `s3`."""
    s3: S3Server

    @property
    def nodes(self):
        """The hosts that run Ray."""
        return (self.head, *self.workers)


@contextmanager
def create_network(directory):
    """Yield a `Network` of five running hosts, all with S3 credentials.

    The laptop's ~/.ssh/id_ed25519 is authorized on the head and the workers.
    """
    missing_programs = [name for name in REQUIRED_PROGRAMS if not shutil.which(name, path=PATH)]
    if missing_programs:
        pytest.skip(f"the test cluster needs {', '.join(missing_programs)}")
    if os.geteuid() != 0:
        pytest.skip("the test cluster needs root, to create namespaces")
    s3 = S3Server(directory / "objects", ADDRESSES["s3"])
    s3.directory.mkdir(parents=True)
    with ExitStack() as stack:
        bridge_process = _create_namespaces(["--net"], "ip link add name bridge0 up type bridge")
        stack.callback(bridge_process.communicate)
        hosts = {name: Host(name, directory, bridge_process) for name in ADDRESSES}
        workers = (hosts["worker1"], hosts["worker2"])
        network = Network(hosts["laptop"], hosts["head"], workers, hosts["s3"], s3)
        key_path = network.laptop.home / ".ssh" / "id_ed25519"
        _generate_ssh_key(key_path)
        for node in network.nodes:
            node.enable_ssh(key_path.with_suffix(".pub"))
        weed_path = Path(s3.executable)  # SeaweedFS, the S3 server
        network.storage.shared_paths += [s3.directory, weed_path.parent, weed_path.resolve().parent]
        for host in hosts.values():
            host.export_env_vars(s3.env_vars)
            stack.callback(host.power_off)
            host.power_on()
        # S3 gets a small file system of its own, so that a test can fill it.
        data_directory = s3.directory / "data"
        data_directory.mkdir()
        network.storage.run_command(
            "mount", "-t", "tmpfs", "-o", "size=512m", "tmpfs", data_directory
        )
        s3.command_prefix = network.storage.get_command_prefix()
        stack.enter_context(s3)
        yield network


def _generate_ssh_key(path):
    _run_locally("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
