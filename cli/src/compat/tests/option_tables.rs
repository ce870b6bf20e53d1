//! The table in `docs/using/migrating.md` says what the commands' own tables say.

use crate::compat::COMMANDS;

const PAGE: &str = include_str!("../../../../docs/using/migrating.md");

fn first_cells() -> impl Iterator<Item = &'static str> {
    let commands = PAGE.split("## Where Peerq differs").next().unwrap();
    commands.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next())
}

#[test]
fn the_manual_lists_every_option_of_every_command_as_it_is() {
    let cell = |options: Vec<&str>| options.iter().map(|names| format!("`{names}`")).collect::<Vec<_>>().join(", ");
    let rows = COMMANDS.iter().map(|it| format!("| `{}` | {} |\n", it.name, it.option_names().map(cell).join(" | ")));
    let table: String = rows.collect();
    assert!(PAGE.contains(&format!("|---|\n{table}\n")), "docs/using/migrating.md should have these rows:\n{table}");
}

#[test]
fn no_command_that_exists_is_listed_as_missing() {
    for command in COMMANDS {
        let mentions = first_cells().filter(|cell| cell.split(", ").any(|it| it.trim_matches('`') == command.name));
        assert_eq!(mentions.count(), 1, "{}", command.name);
    }
}

#[test]
fn no_name_means_two_options() {
    for command in COMMANDS {
        let mut names: Vec<_> = command.option_names().into_iter().flatten().flat_map(|it| it.split(' ')).collect();
        names.sort_unstable();
        assert!(names.windows(2).all(|pair| pair[0] != pair[1]), "{}: {names:?}", command.name);
    }
}
