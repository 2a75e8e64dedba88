//! The examples at the end of the commands' help.

pub(super) const FIRST_STEPS: &str = "\
Examples:
  # Try it in front of one server, with no config file
  leasegate serve -- npx -y @modelcontextprotocol/server-filesystem .

  # Set it up with a config and a policy
  leasegate init
  leasegate check
  leasegate keys create --principal alice --group writers
  leasegate serve

Run `leasegate help COMMAND` for a command's options.";

pub(super) const SERVE: &str = "\
Examples:
  # Serve the upstreams in leasegate.toml
  leasegate serve

  # Proxy one stdio server, or one HTTP server, with no config file
  leasegate serve -- npx -y @modelcontextprotocol/server-filesystem .
  leasegate serve --upstream http://127.0.0.1:3001/mcp";

pub(super) const INIT: &str = "\
Examples:
  leasegate init
  leasegate init --preset filesystem
  leasegate init --from .vscode/mcp.json";

pub(super) const CHECK: &str = "\
Examples:
  leasegate check
  leasegate check --offline --config /etc/leasegate/leasegate.toml";

pub(super) const POLICY_TEST: &str = "\
Example:
  leasegate policy test cases.toml";

pub(super) const CONNECT: &str = "\
Examples:
  leasegate connect claude-code
  leasegate connect vscode --tenant acme --upstream docs";

pub(super) const KEYS_CREATE: &str = "\
Example:
  leasegate keys create --principal alice --tenant acme --group writers --expires 90d";

pub(super) const TASKS: &str = "\
Example:
  leasegate tasks list --principal alice --status working";

pub(super) const APPROVALS: &str = "\
Examples:
  leasegate approvals list
  leasegate approvals approve 019c3f6a-52d1-7b40-9e6c-2a8d41f07b35 --reason expected";

pub(super) const REVOKE: &str = "\
Examples:
  # See what would be stopped, then block alice
  leasegate revoke --principal alice --preview
  leasegate revoke --principal alice

  # Block one agent in one tenant
  leasegate revoke --tenant acme --agent writer

To undo a revocation, use `leasegate revocations lift`.";

pub(super) const INVALIDATE: &str = "\
Examples:
  leasegate invalidate --resource document:plan
  leasegate invalidate --tenant acme";

pub(super) const RECEIPTS: &str = "\
Examples:
  # Find the last hour's denials, and ask for the reason behind one
  leasegate receipts search --verdict deny --since 1h
  leasegate receipts explain 019c3f6a-52d1-7b40-9e6c-2a8d41f07b35

  # List who touched a document this week, and count each person's calls
  leasegate receipts who document:payroll --since 7d
  leasegate receipts usage --by principal --since 7d

  # Check that the receipts have not been tampered with
  leasegate receipts verify";

pub(super) const REPORT: &str = "\
Examples:
  # The last week, for all tenants
  leasegate receipts report last-week --since 7d

  # March, for one tenant
  leasegate receipts report acme-march --tenant acme --since 2026-03-01 --until 2026-04-01";

pub(super) const BACKUP: &str = "\
Example:
  leasegate backup store.json";

pub(super) const RESTORE: &str = "\
Example:
  leasegate restore store.json";

pub(super) const COMPLETIONS: &str = "\
Example:
  leasegate completions bash > ~/.local/share/bash-completion/completions/leasegate";

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory, Parser};

    use crate::cli::arguments::Cli;

    fn with_subcommands(command: &Command) -> Vec<&Command> {
        let shown = command.get_subcommands().filter(|own| !own.is_hide_set());
        shown.flat_map(with_subcommands).chain([command]).collect()
    }

    #[test]
    fn every_example_is_a_valid_command_line() {
        let root = Cli::command();
        let helps = with_subcommands(&root).into_iter().filter_map(Command::get_after_help);
        let text: String = helps.map(|help| format!("{help}\n")).collect();
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with("  leasegate ")).collect();
        assert!(lines.len() > 20, "{text}");
        for line in lines {
            let words = line.split_whitespace().take_while(|word| *word != ">");
            assert_eq!(Cli::try_parse_from(words).err().map(|e| e.to_string()), None, "{line}");
        }
    }

    #[test]
    fn every_command_and_argument_has_help() {
        for command in with_subcommands(&Cli::command()) {
            assert!(command.get_about().is_some(), "{command}");
            for argument in command.get_arguments() {
                assert!(argument.get_help().is_some(), "{command}: {}", argument.get_id());
            }
        }
    }
}
