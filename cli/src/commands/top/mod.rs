//! `peerq top`

mod screen;
mod state;
mod view;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Result;

use self::{
    screen::{Key, Screen},
    state::State,
};
use crate::{client::Daemon, output::say};

const REFRESH: Duration = Duration::from_secs(1);
/// Output shows sooner than the cluster is asked again.
const REDRAW: Duration = Duration::from_millis(200);

pub fn run() -> Result<ExitCode> {
    let (daemon, mut state) = (Daemon::find()?, State::default());
    state.refresh(&daemon)?;
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        say(view::plain_text(&state).trim_end_matches('\n'))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (mut screen, mut refreshed) = (Screen::open()?, Instant::now());
    loop {
        screen.draw(&state)?;
        let only_own = state.only_own;
        for key in screen.keys(REDRAW)? {
            match key {
                Key::Quit => return Ok(ExitCode::SUCCESS),
                Key::Move(rows) => state.move_cursor(rows),
                Key::Mine => state.only_own = !state.only_own,
                Key::Output => state.toggle_output()?,
            }
        }
        if refreshed.elapsed() >= REFRESH || only_own != state.only_own {
            // A node that restarts should not end the view.
            (state.error, refreshed) = (state.refresh(&daemon).err(), Instant::now());
        }
    }
}
