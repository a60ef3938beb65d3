//! A link with a long round trip, on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The URL of a relay to `url` that holds each request back for `round_trip`.
pub fn delayed(url: &str, round_trip: Duration) -> Result<String> {
    let (scheme, server) = url.split_once("://").context("a URL")?;
    let (listener, server) = (TcpListener::bind("127.0.0.1:0")?, server.to_owned());
    let relay = format!("{scheme}://{}", listener.local_addr()?);
    thread::spawn(move || -> Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect(&server)?);
            [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
            let (mut replies, mut back) = (server.try_clone()?, client.try_clone()?);
            thread::spawn(move || pump(&mut replies, |bytes| Ok(back.write_all(bytes)?)));
            hold_back(client, server, round_trip);
        }
    });
    Ok(relay)
}

fn pump(from: &mut TcpStream, mut to: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            len => to(&buffer[..len])?,
        }
    }
}

/// On threads, because tokio's timer rounds up to a millisecond.
fn hold_back(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, held) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        pump(&mut from, |bytes| Ok(sender.send((Instant::now(), bytes.into()))?))
    });
    thread::spawn(move || {
        for (came, bytes) in held {
            thread::sleep(delay.saturating_sub(came.elapsed()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Both)
    });
}
