//! `sstat`: what the steps that run have used so far.

use std::{io::Write, process::ExitCode};

use anyhow::Result;

use super::{
    accounting_fields::FIELDS,
    accounting_table::{AccountingTable, Field, title},
    format::set_units,
    job_fields as fields,
    steps::{Line, Named},
};
use crate::{
    client::Daemon,
    compat::common::{Args, Stdout, Style, Syntax, reject, rows_of},
    output::remark,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        "-a --allsteps, -o --fields --format=, -e --helpformat, -j --job --jobs=, --noconvert, -n --noheader, \
        -p --parsable, -P --parsable2",
    ],
    ignored: "-v --verbose",
    refused: &[("-i --pidformat", "a step's processes are not listed; use `srun --overlap --jobid ID ps`")],
};

const DEFAULT_FORMAT: &str = "JobID AllocTRES MaxVMSize MaxVMSizeNode MaxVMSizeTask AveVMSize MaxRSS MaxRSSNode \
    MaxRSSTask AveRSS MaxPages MaxPagesNode MaxPagesTask AvePages MinCPU MinCPUNode MinCPUTask AveCPU NTasks AveCPUFreq \
    ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov ConsumedEnergy MaxDiskRead MaxDiskReadNode MaxDiskReadTask AveDiskRead \
    MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask AveDiskWrite TRESUsageInAve TRESUsageInMax TRESUsageInMaxNode \
    TRESUsageInMaxTask TRESUsageInMin TRESUsageInMinNode TRESUsageInMinTask TRESUsageInTot TRESUsageOutAve \
    TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask TRESUsageOutMin TRESUsageOutMinNode TRESUsageOutMinTask \
    TRESUsageOutTot";
const OTHER_FIELDS: &str = "ConsumedEnergyRaw NodeList ReqCPUFreq SLUID";

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let fields = step_fields();
    if args.has("--helpformat") {
        fields.iter().try_for_each(|field| writeln!(out, "{}", title(field)))?;
        return Ok(ExitCode::SUCCESS);
    }
    set_units(args)?;
    let operands = args.operands.iter().flat_map(|word| word.split(','));
    let named = Named::parse(&args.list("--jobs").into_iter().chain(operands).collect::<Vec<_>>())?;
    if named.jobs().is_empty() {
        reject!("no job was named", remedy = "-j ID, or -j ID.batch");
    }
    let names = if args.has("--format") { args.list("--format") } else { vec![DEFAULT_FORMAT] };
    let (table, daemon) = (AccountingTable::new(&names, &fields, args)?, Daemon::find()?);
    table.print_header(out)?;
    for id in named.jobs() {
        let mut lines = Line::running_steps(&daemon, rows_of(&daemon, id)?)?;
        lines.retain(|line| named.admits(line));
        if lines.is_empty() {
            remark(format_args!("error: No steps running for JobId={}", id.0));
        }
        for lines in lines.chunk_by(|one, next| one.row.task() == next.row.task()) {
            // For a job alone, Slurm gives its first numbered step.
            let first = lines.iter().position(|line| line.step.as_ref().is_some_and(|step| step.number.is_some()));
            for (place, line) in lines.iter().enumerate() {
                if args.has("--allsteps") || named.names_step(line) || first == Some(place) {
                    table.print_row(out, line)?;
                }
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// They are `sacct`'s, but for a few titles and widths.
fn step_fields() -> Vec<Field<Line>> {
    let is_kept =
        |field: &&Field<Line>| DEFAULT_FORMAT.split(' ').chain(OTHER_FIELDS.split(' ')).any(|it| it == field.0);
    let adapted = |&(title, width, value): &Field<Line>| -> Field<Line> {
        match title {
            "JobID" => (title, width, |line| line.id(fields::raw_id(&line.row))),
            "NodeList" => ("Nodelist", 20, value),
            "AveDiskRead" | "AveDiskWrite" => (title, 12, value),
            _ => (title, width, value),
        }
    };
    FIELDS.iter().filter(is_kept).map(adapted).collect()
}
