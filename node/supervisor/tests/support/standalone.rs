//! The processes that the tests need: the supervisor, its client, and a job that fills memory.

use std::{hint::black_box, path::Path, process::ExitCode, thread, time::Duration};

use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use peerq_gossip::codec;
use peerq_supervisor::{PumpResult, Session, protocol::Open};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[1..] {
        ["serve", dir] => Ok(peerq_supervisor::main(Path::new(dir))),
        // The build folder may be closed to that user, so the change comes after the exec.
        ["serve", dir, uid] => {
            setgroups(&[])?;
            setgid(Gid::from_raw(uid.parse()?))?;
            setuid(Uid::from_raw(uid.parse()?))?;
            nix::sys::prctl::set_dumpable(true)?;
            Ok(peerq_supervisor::main(Path::new(dir)))
        }
        // Stands in for the daemon, as the supervisor's parent.
        ["parent", dir] => {
            std::process::Command::new(std::env::current_exe()?).args(["serve", dir]).status()?;
            Ok(ExitCode::SUCCESS)
        }
        ["attach", dir, run] => {
            let mut session = Session::new()?;
            let mut stream = peerq_supervisor::connect(Path::new(dir))?;
            codec::write_frame(&mut stream, &Open::Attach { run: run.parse()?, client: 0 })?;
            match session.pump(stream) {
                PumpResult::Finished => Ok(ExitCode::SUCCESS),
                other => Err(format!("{other:?}").into()),
            }
        }
        ["fill", mebibytes, millis] => {
            let memory = black_box(vec![1u8; mebibytes.parse::<usize>()? << 20]);
            thread::sleep(Duration::from_millis(millis.parse()?));
            drop(memory);
            Ok(ExitCode::SUCCESS)
        }
        _ => Err("usage: serve DIR [UID] | parent DIR | attach DIR RUN | fill MEBIBYTES MILLIS".into()),
    }
}
