mod deployment;
mod program;
mod server;

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
pub use deployment::{Deployment, Topology};
pub use program::Program;
pub use server::Server;

/// A free loopback port, reserved against other tests for as long as this lives.
#[derive(Debug)]
pub struct Port {
    /// The port.
    pub number: u16,
    /// Holding the UDP port of the same number is a lock that works across processes.
    _reservation: UdpSocket,
}

impl Port {
    /// Picks one below the ephemeral range, where no client takes it during a restart.
    pub fn reserve() -> Result<Self> {
        for _ in 0..1000 {
            let number = fastrand::u16(12_000..26_000);
            if let Ok(_reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))
                && TcpListener::bind((Ipv4Addr::LOCALHOST, number)).is_ok()
            {
                return Ok(Self { number, _reservation });
            }
        }
        bail!("no loopback port is free")
    }
}

/// Polls `condition` for up to a minute.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        if Instant::now() > deadline {
            bail!("gave up waiting until {what}");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
