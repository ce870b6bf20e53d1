//! `peerq up` and `peerq down`

use std::{
    fmt,
    io::{self, BufRead, IsTerminal, Read},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use clap::Args;
use peerq_api::{ClientError, request, text::normalize, units::parse_size_mib};
use peerq_model::Error;
use peerq_node::{Advertise, MAX_TICKET_BYTES, Options, check_name};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt::format::Writer, layer::SubscriberExt, util::SubscriberInitExt};

use super::job_options::cpu_count;
use crate::{client::Daemon, output::remark};

/// Cancelling jobs takes up to 15 s, and handing over votes up to 30 s.
const STOP_LIMIT: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(
    after_help = "A node remembers --name, --listen, --advertise, --zone and --part-time. Give --cpus, --mem, --config and --http each time."
)]
pub struct Up {
    /// The node's name [default: the host's]
    #[arg(long, value_parser = check_name)]
    name: Option<String>,
    /// The address and port on which to listen for other nodes [default: 0.0.0.0:7477, which covers IPv6 too]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The address that other nodes dial, as behind NAT; '' undoes it [default: this machine's addresses and host name]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_advertise)]
    advertise: Option<Advertised>,
    /// Join the cluster of this ticket, or '-' to read it from stdin; a member takes its peers' addresses from it
    #[arg(long, value_name = "TICKET")]
    join: Option<String>,
    /// Cores to offer [default: all]
    #[arg(long, value_name = "N", value_parser = cpu_count(), allow_negative_numbers = true)]
    cpus: Option<u32>,
    /// Memory to offer [default: all]
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    mem: Option<u64>,
    /// Declared GPUs, reserved resources, scratch and hooks, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve a read-only page, JSON and Prometheus metrics here, to whoever can connect [default: off]
    #[arg(long, value_name = "IP:PORT")]
    http: Option<SocketAddr>,
    /// A host name by which the page is reached, besides IP addresses, localhost and this machine's own
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',', requires = "http", value_parser = parse_host)]
    http_host: Vec<String>,
    /// A rack, room or building; the copies of each job are spread over zones
    #[arg(long, value_parser = |zone: &str| if zone.is_empty() { Ok(String::new()) } else { check_name(zone) })]
    zone: Option<String>,
    /// This machine is often off, so the queue must not depend on it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
    part_time: Option<bool>,
    /// The state folder was moved here, and no other copy of it will ever run
    #[arg(long)]
    moved: bool,
    #[arg(long, hide = true)]
    private: bool,
}

/// An alias, because clap takes a nested `Option` for an option whose value may be left out.
type Advertised = Option<Advertise>;

impl Up {
    pub fn run(self) -> Result<ExitCode> {
        let level = std::env::var("PEERQ_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
        let timer: fn(&mut Writer<'_>) -> fmt::Result =
            |writer| write!(writer, "{}", jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S%.3f"));
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_timer(timer).with_target(false);
        let filter = Targets::new().with_target("peerq", level);
        tracing_subscriber::registry().with(log.log_internal_errors(false)).with(filter).init();
        peerq_node::run(self.options()?)?;
        Ok(ExitCode::SUCCESS)
    }

    pub fn options(self) -> Result<Options> {
        Ok(Options {
            dir: Daemon::dir_for_up()?,
            name: self.name,
            listen: self.listen,
            advertise: self.advertise,
            zone: self.zone,
            part_time: self.part_time,
            join: if self.join.as_deref() == Some("-") { Some(read_ticket()?) } else { self.join },
            moved: self.moved,
            cpus: self.cpus,
            mem_mib: self.mem,
            config: self.config,
            private: self.private,
            http: self.http,
            http_hosts: self.http_host,
        })
    }
}

/// A person pastes one line. A file or a pipe is read whole, since mail may have wrapped the ticket.
fn read_ticket() -> Result<String> {
    let (mut input, mut bytes) = (io::stdin().lock().take(2 * MAX_TICKET_BYTES as u64), Vec::new());
    let read = if io::stdin().is_terminal() {
        remark("paste the ticket, and press Enter");
        input.read_until(b'\n', &mut bytes)
    } else {
        input.read_to_end(&mut bytes)
    };
    let failed = |error| Error::failed(format!("cannot read the ticket from stdin: {error}"));
    read.map_err(|error| failed(error).remedy("`--join - <FILE`"))?;
    Ok(String::from_utf8_lossy(&normalize(bytes)).into())
}

fn parse_advertise(text: &str) -> Result<Advertised, Error> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

fn parse_host(name: &str) -> Result<String, Error> {
    let is_plain =
        (1..=253).contains(&name.len()) && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
    let forms = "give a host name alone, with no port, such as peerq.lab.example";
    is_plain.then(|| name.into()).ok_or_else(|| Error::invalid(forms))
}

#[derive(Args)]
pub struct Down {
    /// Cancel the jobs, and the tasks of arrays, that run here. Without it they keep running, and the next `peerq up` adopts them
    #[arg(long)]
    pub(super) cancel_jobs: bool,
}

impl Down {
    pub fn run(self) -> Result<ExitCode> {
        let mut client = Daemon::find()?.send(&request::Down { cancel_jobs: self.cancel_jobs })?;
        let done = client.receive_within(STOP_LIMIT)?;
        // The connection closes when the daemon has exited.
        match client.receive_within(STOP_LIMIT) {
            Ok(_) | Err(ClientError::Interrupted) => remark(done),
            Err(error) => return Err(error.into()),
        }
        Ok(ExitCode::SUCCESS)
    }
}
