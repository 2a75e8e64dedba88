//! The command line.

use std::{net::SocketAddr, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use uuid::Uuid;

use super::{
    clients, examples, in_sandbox, init, manage::Filter, receipts::Receipts, review, running,
};

/// The help lists these options apart, so that a command's own stand out.
const GLOBAL: &str = "Global options";

/// A reverse proxy for MCP servers. It checks each call against your policy, stops running work
/// when permission is withdrawn, and records every decision in a receipt.
#[derive(Parser)]
#[command(version, after_help = examples::FIRST_STEPS)]
pub(super) struct Cli {
    /// The config file [default: leasegate.toml]
    #[arg(long, short, global = true, value_name = "FILE", env = "LEASEGATE_CONFIG")]
    #[arg(help_heading = GLOBAL)]
    pub(super) config: Option<PathBuf>,
    /// Ignore leasegate.toml, and manage the gateway that was started in this folder without it
    #[arg(long, global = true, help_heading = GLOBAL)]
    pub(super) no_config: bool,
    /// Send the command to this admin port, with the credential in LEASEGATE_OPERATOR_KEY
    #[arg(long, global = true, value_name = "URL", env = "LEASEGATE_ADMIN", help_heading = GLOBAL)]
    pub(super) admin: Option<http::Uri>,
    /// Print the result as JSON, if the command supports that
    #[arg(long, global = true, help_heading = GLOBAL)]
    pub(super) json: bool,
    /// The format of the log, which goes to standard error
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "LEASEGATE_LOG_FORMAT",
        ignore_case = true,
        default_value = "text",
        help_heading = GLOBAL
    )]
    pub(super) log_format: LogFormat,
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run the gateway, from a config file or in front of one server
    #[command(after_help = examples::SERVE)]
    Serve(Serve),
    /// Write a commented config and a starter policy, without overwriting anything
    #[command(after_help = examples::INIT)]
    Init {
        /// Write the config and the policy for this well-known server
        #[arg(long, ignore_case = true)]
        preset: Option<init::Preset>,
        /// Draft the config from an MCP client's settings. This starts or calls each server in them
        #[arg(long, value_name = "FILE", conflicts_with = "preset")]
        from: Option<PathBuf>,
    },
    /// Validate the config and the policy, and compare the config's tools with each server's
    #[command(after_help = examples::CHECK)]
    Check(Check),
    /// Print the config file's JSON Schema, which editors use to complete and check keys
    Schema,
    /// Test the connections to issuers, policy engine, store and servers, and suggest fixes
    Doctor(Visitor),
    /// Test the policies, or draft them from what was observed
    #[command(subcommand)]
    Policy(Policy),
    /// Print the settings that connect an MCP client to the gateway
    #[command(after_help = examples::CONNECT)]
    Connect(Connect),
    /// Create, list, rotate, update and revoke the API keys that clients use to call the gateway
    #[command(subcommand)]
    Keys(super::keys::Keys),
    /// Show what a person can do, who can touch a resource, or what a new policy would change
    #[command(after_help = super::access::EXAMPLES)]
    Access(super::access::Access),
    /// List, show and cancel MCP tasks
    #[command(subcommand, after_help = examples::TASKS)]
    Tasks(Tasks),
    /// List and end the calls, sessions and processes that run now
    Running {
        #[command(subcommand)]
        command: Option<running::Running>,
    },
    /// List, show, approve and deny calls that are waiting for approval
    #[command(subcommand, after_help = examples::APPROVALS)]
    Approvals(review::Approvals),
    /// List, show, discard and release results that were withheld from their callers
    #[command(subcommand)]
    Quarantine(review::Quarantine),
    /// Show what secret detection would match in files or folders, with the config's patterns
    Scan {
        /// The files or folders to scan
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Block the callers that match all the given options, and stop their running work
    #[command(after_help = examples::REVOKE)]
    Revoke(Revoke),
    /// List and lift revocations
    #[command(subcommand)]
    Revocations(Revocations),
    /// End leases (cached permissions) after a change, so that running work is checked again
    #[command(after_help = examples::INVALIDATE)]
    Invalidate(Invalidate),
    /// Show whether each identity provider's security events (CAEP, RISC) are arriving
    Signals,
    /// Show each upstream server's mode and status at every replica, or drain one for an upgrade
    Upstreams {
        #[command(subcommand)]
        command: Option<super::upstreams::Upstreams>,
    },
    /// Show the replicas and whether each can be reached, or forget one
    Replicas {
        #[command(subcommand)]
        command: Option<super::replicas::Replicas>,
    },
    /// Show which operator you are, and what you may do
    Whoami,
    /// Search, explain, verify and replay receipts, the record of every decision
    #[command(subcommand, after_help = examples::RECEIPTS)]
    Receipts(Receipts),
    /// Make the running gateway read its config, policy and certificates again
    Reload,
    /// Write the embedded store to a file, with the gateway running or stopped
    #[command(after_help = examples::BACKUP)]
    Backup {
        /// The file to write. An existing file is replaced only if it is an earlier backup
        file: PathBuf,
    },
    /// Restore a stopped gateway's embedded store from a backup, keeping later revocations
    #[command(after_help = examples::RESTORE)]
    Restore(Restore),
    /// Print a shell's completion script
    #[command(after_help = examples::COMPLETIONS)]
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    WithDescriptors(super::descriptors::WithDescriptors),
    #[command(hide = true)]
    InSandbox(in_sandbox::InSandbox),
}

#[derive(Args)]
pub(super) struct Restore {
    /// A file that `leasegate backup` wrote
    pub(super) file: PathBuf,
    /// Restore even if the current store is gone, and with it any revocations since the backup
    #[arg(long)]
    pub(super) accept_lost_revocations: bool,
}

#[derive(Args)]
pub(super) struct Serve {
    /// Proxy the Streamable HTTP server at this URL, without a config file
    #[arg(long, value_name = "URL", conflicts_with = "command")]
    pub(super) upstream: Option<String>,
    /// Where to listen [default: the config's `listen`, or 127.0.0.1:8700]
    #[arg(long, value_name = "IP:PORT")]
    pub(super) listen: Option<SocketAddr>,
    /// Start even if the store is missing revocations that the receipts record
    #[arg(long)]
    pub(super) accept_lost_revocations: bool,
    /// Run and proxy this stdio server, without a config file
    #[arg(last = true)]
    pub(super) command: Vec<String>,
}

#[derive(Args)]
pub(super) struct Check {
    /// Check only the files, without starting or contacting any server
    #[arg(long, conflicts_with_all = ["tenant", "principal"])]
    pub(super) offline: bool,
    #[command(flatten)]
    pub(super) visitor: Visitor,
}

#[derive(Args, Default)]
pub(super) struct Visitor {
    /// List each server's tools as this tenant [default: the upstream's first tenant]
    #[arg(long)]
    pub(super) tenant: Option<String>,
    /// The user name to put in place of {principal} in an upstream's settings
    #[arg(long)]
    pub(super) principal: Option<String>,
    /// A client's header, for the upstreams whose `pass_headers` name it
    #[arg(long, value_name = "NAME: VALUE", value_parser = header)]
    pub(super) header: Vec<(String, String)>,
}

fn header(line: &str) -> Result<(String, String), &'static str> {
    let (name, value) = line.split_once(':').ok_or("write it as 'X-Project: apollo'")?;
    Ok((name.trim().to_lowercase(), value.trim().into()))
}

#[derive(Args)]
pub(super) struct Connect {
    /// The MCP client to print settings for
    #[arg(ignore_case = true)]
    pub(super) client: clients::Client,
    /// Print settings for this upstream only
    #[arg(long, value_name = "NAME")]
    pub(super) upstream: Option<String>,
    /// Use this tenant's URLs and issuer
    #[arg(long)]
    pub(super) tenant: Option<String>,
    /// The OAuth client id registered at the issuer [default: the issuer's client_id]
    #[arg(long, value_name = "ID", conflicts_with = "key")]
    pub(super) client_id: Option<String>,
    /// Authenticate with one of the gateway's keys instead of OAuth
    #[arg(long)]
    pub(super) key: bool,
}

#[derive(Subcommand)]
pub(super) enum Tasks {
    /// List tasks, each with its status and the time at which that was last known to be true
    ///
    /// ON_REVOKE is what revoking the task's owner would do to a task that has not finished: "stop"
    /// a live task, or "let finish" a sealed task and withhold its result.
    List(TaskFilter),
    /// Print a task's caller, resources, lease and cancellation state, as JSON
    Show {
        /// The task's id, from `leasegate tasks list`
        id: Uuid,
    },
    /// Cancel a task, and withhold its result
    Cancel {
        /// The task's id, from `leasegate tasks list`
        id: Uuid,
    },
}

#[derive(Args, serde::Serialize)]
pub(super) struct TaskFilter {
    /// Only tasks with this status
    #[arg(long, value_parser = ["working", "input_required", "lost", "completed", "failed", "cancelled"])]
    status: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    filter: Filter,
}

#[derive(Args, serde::Serialize)]
pub(super) struct Revoke {
    #[command(flatten)]
    #[serde(flatten)]
    subject: Subject,
    /// Your reason, which is listed with the revocation and recorded in the receipt
    #[arg(long)]
    reason: Option<String>,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    exact: bool,
    /// Show what would be stopped, without revoking anything
    #[arg(long)]
    #[serde(skip)]
    pub(super) preview: bool,
}

#[derive(Args, serde::Serialize)]
#[group(required = true, multiple = true)]
pub(super) struct Subject {
    /// An issuer's URL, or "leasegate" for the gateway's own keys
    #[arg(long)]
    pub(super) issuer: Option<String>,
    /// The name of a user or a service
    #[arg(long)]
    pub(super) principal: Option<String>,
    /// The name of a tenant
    #[arg(long)]
    pub(super) tenant: Option<String>,
    /// The name of an agent that acts for a user
    #[arg(long)]
    pub(super) agent: Option<String>,
    /// The id of a login session or of a key
    #[arg(long)]
    pub(super) session: Option<String>,
}

#[derive(Args, serde::Serialize)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub(super) struct Invalidate {
    /// A resource as CLASS:ID, such as document:plan, or CLASS for the whole class
    #[arg(long, group = "what")]
    pub(super) resource: Option<String>,
    /// The name of a user or a service
    #[arg(long, group = "what")]
    pub(super) principal: Option<String>,
    /// The name of a tenant
    #[arg(long, group = "what")]
    pub(super) tenant: Option<String>,
    /// An issuer's URL, or "leasegate" for the gateway's own keys
    #[arg(long, group = "what")]
    pub(super) issuer: Option<String>,
    /// For 24 hours, accept no policy engine answer based on data older than this revision
    #[arg(long, value_name = "NUMBER")]
    pub(super) min_revision: Option<u64>,
    /// Take each name as typed, even with white space at an end or an invisible character
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    exact: bool,
}

#[derive(Subcommand)]
pub(super) enum Revocations {
    /// List the revocations in force
    List,
    /// End a revocation. Work that it cancelled stays cancelled
    Lift {
        /// The revocation's id, from `leasegate revocations list`
        #[arg(value_parser = |id: &str| id.parse::<Uuid>().or(Err("give an id from `leasegate revocations list`")))]
        id: Uuid,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(Subcommand)]
pub(super) enum Policy {
    /// List the calls that only observe mode let pass, by person and tool
    Refusals(super::suggest::Refusals),
    /// Draft a policy that allows what was observed, with test cases, without overwriting anything
    #[command(after_help = super::suggest::EXAMPLES)]
    Suggest(super::suggest::Suggest),
    /// Run test cases against the Cedar policies
    #[command(after_help = examples::POLICY_TEST)]
    Test(super::cases::Test),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

impl Command {
    /// Whether it is about a gateway that has run, and not about files.
    pub(super) fn manages(&self) -> bool {
        use Command::*;
        !matches!(
            self,
            Serve(_)
                | Init { .. }
                | Check(_)
                | Schema
                | Doctor(_)
                | Policy(self::Policy::Test { .. })
                | Scan { .. }
                | Completions { .. }
                | InSandbox(_)
        )
    }
}
