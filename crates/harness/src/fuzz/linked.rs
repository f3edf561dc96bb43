//! Coverage-guided fuzzing of an implementation that is linked into the same program.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use super::dice::Dice;
use super::fuzzer::Fuzzer;
use super::generate::Generator;
use super::outcome::{Fault, Finding, Run};
use super::run::Pace;
use super::script::Script;
use crate::Target;
use crate::check::Untestable;

/// The entry for an engine such as libFuzzer. It turns the engine's bytes into a [`Script`], so that nearly
/// every input gets past startup and the CRC, and judges the server by the same model as `iwarp fuzz`.
///
/// ```no_run
/// # fn serve_rping(_: std::net::TcpStream) {}
/// # let input = [];
/// let mut server = iwarp_harness::fuzz::Linked::new(serve_rping)?;
/// // For each of the engine's inputs:
/// let script = server.script(&input);
/// if let Some(finding) = server.run(&script).finding {
///     panic!("{finding}\n{script}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Linked {
    fuzzer: Fuzzer,
    /// Gets the client's port each time that the server has finished with a connection.
    served: Receiver<u16>,
}

impl Linked {
    /// `serve` must be an rping server for one TCP connection, and return when that has ended. It is called
    /// for one connection after another, on a thread that lasts as long as the program.
    pub fn new(mut serve: impl FnMut(TcpStream) + Send + 'static) -> Result<Self, Untestable> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (target, (done, served)) = (Target::server(listener.local_addr()?), mpsc::channel());
        thread::Builder::new().spawn(move || {
            while let Ok((stream, client)) = listener.accept() {
                serve(stream);
                let _ = done.send(client.port());
            }
        })?;
        Ok(Self { fuzzer: Fuzzer::new(target)?, served })
    }

    /// As [`Fuzzer::with_buffer_size`].
    #[must_use]
    pub fn with_buffer_size(self, size: usize) -> Self {
        Self { fuzzer: self.fuzzer.with_buffer_size(size), ..self }
    }

    /// The case that `input` stands for. Any bytes will do, and fewer make a simpler case. Another release
    /// may read them otherwise, so keep a finding as its script.
    pub fn script(&self, input: &[u8]) -> Script {
        Script::of(
            self.fuzzer.far_end(),
            Generator::new(Dice::Bytes(input), &self.fuzzer.profile).connection(),
        )
    }

    /// Runs a script until the server has returned, so that all that it does counts for this input.
    pub fn run(&mut self, script: &Script) -> Run {
        let (timeout, mut run) = (self.fuzzer.target.timeout, Run::empty());
        for connection in script.connections.iter().flat_map(|it| std::iter::repeat_n(it, it.times as usize))
        {
            run = self.fuzzer.play(connection, Pace::brisk(timeout));
            let mut ports = std::iter::from_fn(|| self.served.recv_timeout(timeout).ok());
            if !ports.any(|port| port == run.trace.port) {
                let finding =
                    Finding::new(Fault::Died, "peer", "it has not returned from a connection that has ended");
                return Run { finding: Some(finding), unjudged: None, ..run };
            }
        }
        run
    }

    /// As [`Fuzzer::shrink`].
    pub fn shrink(&mut self, script: Script, run: Run) -> (Script, Run) {
        self.fuzzer.shrink(script, run)
    }
}
