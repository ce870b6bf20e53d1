//! `peerq up`

use std::{
    fmt,
    io::{self, BufRead, IsTerminal, Read},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Args;
use peerq_api::units::parse_size_mib;
use peerq_node::{Advertise, MAX_TICKET_BYTES, Options, check_name};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    filter::Targets,
    fmt::{format::Writer, time::FormatTime},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::{console::remark, home::Daemon, job_options::cpu_count};

#[derive(Args)]
#[command(
    after_help = "A node remembers --name, --listen, --advertise, --zone and --part-time. Give --cpus, --mem, --config and --http each time."
)]
pub struct Up {
    /// The node's name [default: the host's]
    #[arg(long, value_parser = check_name)]
    name: Option<String>,
    /// The one port for other nodes [default: 0.0.0.0:7477, which covers IPv6 too]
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
    /// Declared GPUs, what to keep back, scratch and hooks, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve a read-only page, JSON and Prometheus metrics here, to whoever can connect [default: off]
    #[arg(long, value_name = "IP:PORT")]
    http: Option<SocketAddr>,
    /// A host name by which the page is reached, beside IP addresses, localhost and this machine's own
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',', requires = "http", value_parser = parse_host)]
    http_host: Vec<String>,
    /// A rack, room or building; keepers are spread over zones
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

struct LocalTime;

impl Up {
    pub fn run(self) -> Result<ExitCode> {
        let level = std::env::var("PEERQ_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
        let log =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_timer(LocalTime).with_target(false);
        let filter = Targets::new().with_target("peerq", level);
        tracing_subscriber::registry().with(log.log_internal_errors(false)).with(filter).init();
        peerq_node::run(self.options()?)?;
        Ok(ExitCode::SUCCESS)
    }

    pub fn options(self) -> Result<Options> {
        let Self {
            name,
            listen,
            advertise,
            join,
            cpus,
            mem: mem_mib,
            config,
            zone,
            part_time,
            moved,
            private,
            http,
            http_host: http_hosts,
        } = self;
        let dir = Daemon::for_up()?;
        let join = if join.as_deref() == Some("-") { Some(read_ticket()?) } else { join };
        Ok(Options {
            dir,
            name,
            listen,
            advertise,
            zone,
            part_time,
            join,
            moved,
            cpus,
            mem_mib,
            config,
            private,
            http,
            http_hosts,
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
    read.context("cannot read the ticket from stdin\ntry: `--join - <FILE`")?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn parse_advertise(text: &str) -> Result<Advertised, &'static str> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

fn parse_host(name: &str) -> Result<String, &'static str> {
    let is_plain =
        (1..=253).contains(&name.len()) && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
    is_plain.then(|| name.into()).ok_or("give a host name alone, with no port, such as peerq.lab.example")
}

impl FormatTime for LocalTime {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        write!(writer, "{}", jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S%.3f"))
    }
}
