//! `peerq top`

mod frame;
mod screen;
mod tail;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Result;
use peerq_api::{GpuView, JobView, NodeView};
use peerq_placement::model::JobState;

use self::{
    screen::{Key, Screen},
    tail::Tail,
};
use crate::{console::say, home::Home, survey::is_own};

const REFRESH: Duration = Duration::from_secs(1);
/// Output shows sooner than the cluster is asked again.
const REDRAW: Duration = Duration::from_millis(200);
const PAGE: isize = 10;

/// All that is on the screen.
#[derive(Default)]
struct Scene {
    nodes: Vec<NodeView>,
    gpus: Vec<GpuView>,
    /// Those that run come first.
    jobs: Vec<JobView>,
    only_own: bool,
    /// A job's id, so that the cursor stays on it as the queue moves.
    chosen: Option<u64>,
    output: Option<Tail>,
    /// Why the rest is out of date.
    trouble: Option<String>,
}

pub fn run() -> Result<ExitCode> {
    let (home, mut scene) = (Home::find()?, Scene::default());
    scene.refresh(&home)?;
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        say(frame::whole(&scene).join("\n"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (mut screen, mut asked) = (Screen::open()?, Instant::now());
    loop {
        let (rows, columns) = screen.size();
        screen.draw(&frame::fitted(&scene, rows, columns))?;
        let (keys, only_own) = (screen.keys(REDRAW)?, scene.only_own);
        for key in keys {
            match key {
                Key::Quit => return Ok(ExitCode::SUCCESS),
                Key::Up => scene.step(-1),
                Key::Down => scene.step(1),
                Key::PageUp => scene.step(-PAGE),
                Key::PageDown => scene.step(PAGE),
                Key::Mine => scene.only_own = !scene.only_own,
                Key::Output => scene.toggle_output()?,
            }
        }
        if asked.elapsed() >= REFRESH || only_own != scene.only_own {
            // A node that restarts should not end the view.
            scene.trouble = scene.refresh(&home).err().map(|error| error.to_string());
            asked = Instant::now();
        }
    }
}

impl Scene {
    fn refresh(&mut self, home: &Home) -> Result<()> {
        let place = self.place();
        (self.nodes, self.gpus, self.jobs) = (home.nodes()?, home.gpus()?, home.jobs(false)?);
        self.jobs.retain(|job| !self.only_own || is_own(job));
        self.jobs.sort_by_key(|job| job.state == JobState::Pending);
        if !self.jobs.iter().any(|job| Some(job.id) == self.chosen) {
            self.chosen = self.jobs.get(place).or(self.jobs.last()).map(|job| job.id);
        }
        Ok(())
    }

    fn place(&self) -> usize {
        self.jobs.iter().position(|job| Some(job.id) == self.chosen).unwrap_or(0)
    }

    fn step(&mut self, by: isize) {
        self.chosen = self.jobs.get(self.place().saturating_add_signed(by)).or(self.jobs.last()).map(|job| job.id);
    }

    fn toggle_output(&mut self) -> Result<()> {
        let shown = self.output.take().map(|tail| tail.job);
        self.output = self.chosen.filter(|job| Some(*job) != shown).map(Tail::follow).transpose()?;
        Ok(())
    }
}
