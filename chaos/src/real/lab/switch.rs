//! The bridge that joins the machines, and the rules that cut it.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::system;

pub const BRIDGE: &str = "switch";

pub struct Switch {
    cuts: u32,
}

/// An nftables table of its own, so that cuts may overlap and heal in any order.
#[must_use]
pub struct Cut(String);

pub fn address(place: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, place as u8 + 1)
}

fn addresses(places: &[usize]) -> String {
    places.iter().map(|&place| address(place).to_string()).collect::<Vec<_>>().join(",")
}

impl Switch {
    pub(super) fn build() -> Result<Self> {
        system("ip", &["link", "add", BRIDGE, "up", "type", "bridge"])?;
        Ok(Self { cuts: 0 })
    }

    /// Silently drops every packet between the two sides.
    pub fn part(&mut self, one: &[usize], other: &[usize]) -> Result<Cut> {
        self.cut(&[(one, other), (other, one)])
    }

    /// Silently drops what `from` sends to `to`, and lets the other direction through.
    pub fn mute(&mut self, from: &[usize], to: &[usize]) -> Result<Cut> {
        self.cut(&[(from, to)])
    }

    /// Silently drops the one link between two machines. Each still reaches all the others.
    pub fn drop_link(&mut self, one: usize, other: usize) -> Result<Cut> {
        self.part(&[one], &[other])
    }

    /// Lets these machines connect to others, and nobody connect to them, as if each were behind a NAT of its own.
    pub fn hide_behind_nat(&mut self, places: &[usize]) -> Result<Cut> {
        self.add_rules(&format!("ip daddr {{ {} }} tcp flags & (syn | ack) == syn drop;", addresses(places)))
    }

    pub fn heal(&mut self, Cut(table): Cut) -> Result<()> {
        system("nft", &["delete", "table", "bridge", &table])
    }

    fn cut(&mut self, directions: &[(&[usize], &[usize])]) -> Result<Cut> {
        let rule = |&(from, to)| format!("ip saddr {{ {} }} ip daddr {{ {} }} drop;", addresses(from), addresses(to));
        self.add_rules(&directions.iter().map(rule).collect::<String>())
    }

    fn add_rules(&mut self, rules: &str) -> Result<Cut> {
        self.cuts += 1;
        let table = format!("cut{}", self.cuts);
        let chain = format!("chain wires {{ type filter hook forward priority 0; {rules} }}");
        system("nft", &[&format!("table bridge {table} {{ {chain}; }}")])?;
        Ok(Cut(table))
    }
}
