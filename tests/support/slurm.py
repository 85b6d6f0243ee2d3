"""A real Slurm on namespace hosts. It needs neither systemd nor cgroups."""

import os
import stat

from tests.support.deployments import wait_for
from tests.support.namespaces import Network
from tests.support.needs import need_program

KILL_WAIT_S = 27
_GPUS = 8


class SlurmCluster(Network):
    """Slurm counts eight GPUs on each node, which are device files and no more."""

    def __init__(self, count):
        for program in ("munged", "slurmctld", "slurmd", "sbatch"):
            need_program(program)
        super().__init__(count)
        try:
            self._configure()
            self._start()
        except BaseException:
            self.close()
            raise

    def run(self, *arguments, **options):
        """What a command prints on the first node."""
        return self[0].run(*arguments, **options).stdout.strip()

    def _configure(self):
        folder = self.folder
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"node0({self[0].address})",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.socket",
            "StateSaveLocation": folder / "slurm-state",
            "SlurmdSpoolDir": folder / "%n.spool",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdLogFile": folder / "%n.log",
            "SlurmctldLogFile": folder / "slurmctld.log",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "SelectType": "select/cons_tres",
            "SlurmdParameters": "config_overrides",
            "GresTypes": "gpu",
            "KillWait": KILL_WAIT_S,
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for host in self.hosts:
            lines.append(f"NodeName={host.name} NodeAddr={host.address} CPUs=2 RealMemory=8000 Gres=gpu:{_GPUS}")
            with (folder / host.name / "hosts").open("a") as names:
                names.writelines(f"{other.address} {other.name}\n" for other in self.hosts if other is not host)
        (folder / "slurm.conf").write_text("\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES\n"]))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{_GPUS - 1}]\n")
        for index in range(_GPUS):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)  # noqa: PTH116

    def _start(self):
        self.run("mungekey", "--create", "--keyfile", self.folder / "munge.key")
        files = (f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed"))
        self.run("munged", "--force", f"--socket={self.folder}/munge.socket", *files)
        self.run("slurmctld")
        for host in self.hosts:
            host.run("slurmd", "-N", host.name)
        idle = ("sinfo", "--noheader", "--states=idle", "--format=%D")
        wait_for(lambda: self.run(*idle) == str(len(self.hosts)), 60, "Slurm's nodes")
