//! The binary does what the table in `docs/using/migrating.md` says.

use crate::support::Cluster;

const PAGE: &str = include_str!("../../docs/using/migrating.md");

#[test]
fn every_option_is_taken_remarked_on_or_refused_as_the_manual_says() {
    let cluster = Cluster::of(1);
    let rows =
        PAGE.lines().skip_while(|line| !line.starts_with("| Command |")).skip(2).take_while(|line| !line.is_empty());
    let mut tried = 0;
    for cells in rows.map(|row| row.split('|').skip(1).collect::<Vec<_>>()) {
        let command = cells[0].trim().trim_matches('`');
        for (column, cell) in cells[1..4].iter().enumerate() {
            for option in cell.split('`').skip(1).step_by(2).filter_map(|names| names.rsplit(' ').next()) {
                // The 1 is the option's value, or else an operand. A flag that submits needs a job.
                let line = match command {
                    "sbatch" | "qsub" | "bsub" => format!("echo true | {command} {option} 1"),
                    // With no node to ask, they end once they have read their options.
                    "srun" | "salloc" | "squeue" | "sinfo" => format!("PEERQ_DIR=none {command} {option} 1"),
                    _ => format!("{command} {option} 1"),
                };
                let said = cluster[0].shell(&format!("echo true > 1; chmod +x 1; {line}")).err;
                let verdicts = [
                    said.contains(&format!("no effect here: {option}\n")),
                    said.contains(&format!("{option} is refused")),
                ];
                assert_eq!(verdicts, [column == 1, column == 2], "{line}: {said}");
                assert!(!said.contains("no such option"), "{line}: {said}");
                tried += 1;
            }
        }
    }
    assert!(tried > 300, "{tried}");
}
