//! Hosts made of namespaces. They have no names outside, so they end with their processes, and
//! they reach only each other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;

use ccl::{Error, Result};

use super::{Session, Setting};

/// The hosts of a cell. Each is named `hostN`, and has the interfaces `lo` and `eth0`.
#[derive(Clone, Copy)]
pub struct Network {
    /// The number of hosts.
    pub hosts: usize,
    world: usize,
    ipv6: bool,
}

impl Network {
    /// Returns the network of this process's cell.
    pub fn current() -> Self {
        let setting = Setting::current();
        Self::of(setting.session, setting.world).expect("the case is listed only across hosts")
    }

    /// Returns the host of `rank`. A host's ranks are consecutive.
    pub fn host_of(self, rank: usize) -> usize {
        rank * self.hosts / self.world
    }

    /// Returns the ranks on `host`.
    pub fn ranks_on(self, host: usize) -> Vec<usize> {
        (0..self.world).filter(|&rank| self.host_of(rank) == host).collect()
    }

    /// Returns the address of `host`.
    pub fn address(self, host: usize) -> IpAddr {
        let number = host as u8 + 1;
        match self.ipv6 {
            true => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, number.into()).into(),
            false => Ipv4Addr::new(10, 0, 0, number).into(),
        }
    }

    /// Takes this host's link down. The other hosts are not told.
    pub fn unplug(self) -> Result<()> {
        succeed(Command::new("ip").args(["link", "set", "dev", "eth0", "down"]))
    }

    pub(super) fn of(session: Session, world: usize) -> Option<Self> {
        match session {
            Session::Thread | Session::Process | Session::Socket => None,
            Session::Hosts => Some(Self { hosts: 2, world, ipv6: false }),
            Session::Containers => Some(Self { hosts: world, world, ipv6: true }),
        }
    }

    /// Builds the hosts once with nothing to run, to see whether this machine allows it.
    pub(super) fn probe(self) -> Result<()> {
        let needs = "needs the right to make namespaces, and util-linux, iproute2 and hostname";
        succeed(&mut self.command(Path::new("true"))).map_err(|error| error.context(needs))
    }

    /// Runs `program` for each rank, with the variables that `Communicator::from_env` reads.
    /// Killing the command, or the thread that started it, kills all of them.
    pub(super) fn command(self, program: &Path) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "unshare"]);
        command.args((!crate::sys::is_root()).then_some("--map-root-user"));
        command.args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]);
        command.args([include_str!("switch.sh"), "switch", include_str!("host.sh")]).arg(program);
        command.args((0..self.hosts).map(|host| {
            let ranks: Vec<_> = self.ranks_on(host).iter().map(usize::to_string).collect();
            format!("{}/24 {}", self.address(host), ranks.join(" "))
        }));
        command.env("WORLD_SIZE", self.world.to_string());
        command.env("MASTER_ADDR", self.address(0).to_string()).env("MASTER_PORT", "29500");
        command.env("CCL_SECRET", "matrix").env("CCL_BACKEND", "cpu").env("CCL_TIMEOUT", "60");
        for name in ["CCL_TRANSPORT", "CCL_SOCKET_IFNAME", "CCL_ADVERTISE_ADDR"] {
            command.env_remove(name);
        }
        command
    }
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output().map_err(|e| Error::io(command.get_program().display(), e))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(()),
        false => Err(Error::other(stderr.lines().next().unwrap_or("it failed in silence"))),
    }
}
