//! The `leasegate` command: which function serves each of its subcommands.

mod access;
mod arguments;
mod backup;
mod bundle;
mod cases;
mod check;
mod clients;
mod connect;
mod descriptors;
mod doctor;
mod examples;
mod import;
mod in_sandbox;
mod init;
mod keys;
mod live_keys;
mod manage;
mod operator;
mod period;
mod reaper;
mod receipts;
mod replicas;
mod report;
mod review;
mod running;
mod scan;
mod search;
mod serve;
mod suggest;
mod survey;
mod terminal;
mod upstreams;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tracing_subscriber::EnvFilter;

use self::{
    arguments::{Cli, Command, LogFormat, Policy},
    operator::Whose,
};
use crate::app::open;
use crate::{client::BoxError, config::Settings, state::home};

type Outcome = Result<(), BoxError>;

const DEFAULT_CONFIG: &str = "leasegate.toml";

pub(crate) fn run() -> ExitCode {
    hide_from_programs();
    let cli = Cli::parse();
    let logs_json = cli.log_format == LogFormat::Json;
    start_log(logs_json);
    cli.json.then(|| terminal::AS_JSON.set(()));
    let outcome = match cli.command {
        Command::InSandbox(arguments) => in_sandbox::run(arguments),
        Command::WithDescriptors(arguments) => Err(descriptors::exec(arguments)),
        Command::Serve(_) if std::process::id() == 1 => reaper::run(),
        _ => {
            let runtime = tokio::runtime::Runtime::new().map_err(BoxError::from);
            runtime.and_then(|runtime| runtime.block_on(dispatch(cli))).map(|()| ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| {
        if error.is::<access::Found>() {
            return access::Found::STATUS.into();
        }
        if logs_json {
            tracing::error!("{error}")
        } else {
            terminal::tell(format_args!("error: {error}"))
        }
        ExitCode::FAILURE
    })
}

/// The programs that it starts run as its user, and could otherwise read its environment and
/// memory through `/proc` or a debugger. They do not inherit this.
fn hide_from_programs() {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{DumpableBehavior, set_dumpable_behavior};
        if let Err(error) = set_dumpable_behavior(DumpableBehavior::NotDumpable) {
            terminal::tell(format_args!(
                "warning: other processes of this user can read the gateway's memory: {error}"
            ));
        }
    }
}

fn start_log(as_json: bool) {
    let filter =
        EnvFilter::try_from_env("LEASEGATE_LOG").unwrap_or_else(|_| "leasegate=info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr);
    // A log that nobody reads any more must not bring the gateway down.
    let log = log.log_internal_errors(false);
    _ = if as_json {
        log.json().flatten_event(true).try_init()
    } else {
        log.with_ansi(std::io::IsTerminal::is_terminal(&std::io::stderr())).try_init()
    };
}

async fn dispatch(Cli { config, no_config, admin, command, .. }: Cli) -> Outcome {
    let file = config.clone().unwrap_or_else(|| DEFAULT_CONFIG.into());
    let has_file = !no_config && (config.is_some() || file.exists());
    // A gateway that was started without a file is managed without one.
    let managed = (has_file || !home::current().exists()).then_some(&*file);
    if no_config
        && (managed.is_some() || !command.manages())
        && !matches!(command, Command::Serve(_))
    {
        return Err(
            "--no-config works only with commands that manage a gateway which was started in this \
             folder without a config; leave it out"
                .into(),
        );
    }
    if has_file && config.is_none() && admin.is_none() && command.manages() && home::is_in_use() {
        let choice = format!(
            "a gateway without a config runs in this folder; add --no-config to manage that \
             gateway, or --config {DEFAULT_CONFIG} to manage the configured one"
        );
        // At the wrong one it would succeed, and stop nobody.
        if matches!(command, Command::Revoke(_) | Command::Invalidate(_)) {
            return Err(choice.into());
        }
        terminal::tell(format_args!("note: this command uses {DEFAULT_CONFIG}; {choice}"));
    }
    if managed.is_none() && matches!(command, Command::Check(_) | Command::Doctor(_)) {
        return Err(format!(
            "there is no {DEFAULT_CONFIG} to check; this folder's gateway runs without a config, \
             and keeps its keys and revocations if you start it the same way again"
        )
        .into());
    }
    let whose = admin.as_ref().map_or(Whose::Config(managed), Whose::Port);
    match command {
        Command::Serve(arguments) => serve::serve(arguments, config.is_some(), &file).await,
        Command::InSandbox(_) | Command::WithDescriptors(_) => {
            Err("only the gateway runs this".into())
        }
        Command::Init { from: Some(from), .. } => {
            import::import(&file, config.is_some(), &from).await
        }
        Command::Init { preset, .. } => init::init(&file, preset),
        Command::Check(arguments) => check::check(&file, arguments).await,
        Command::Schema => {
            terminal::say(init::schema());
            Ok(())
        }
        Command::Doctor(visitor) => doctor::doctor(&file, &visitor).await,
        Command::Policy(Policy::Test(own)) => {
            cases::test(&Settings::load(&file)?, own, whose).await
        }
        Command::Access(own) => {
            operator::with(whose, async |api| access::run(api, own).await).await
        }
        Command::Policy(Policy::Suggest(own)) => suggest::suggest(whose, &own).await,
        Command::Policy(Policy::Refusals(own)) => {
            operator::with(whose, async |api| suggest::refusals(api, &own).await).await
        }
        Command::Scan { paths } if has_file => scan::scan(&Settings::load(&file)?, &paths),
        Command::Scan { paths } => scan::scan(&Settings::with(Default::default()), &paths),
        Command::Connect(arguments) => {
            let settings = match managed {
                Some(file) => Settings::load(file)?,
                // A client's settings do not depend on which server it is.
                None => Settings::ad_hoc(None, vec!["server".into()])?,
            };
            connect::connect(settings, &arguments)
        }
        Command::Completions { shell } => {
            // It would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "leasegate", &mut script);
            terminal::say(String::from_utf8_lossy(&script));
            Ok(())
        }
        Command::Restore(arguments) => {
            backup::restore(&open::own_settings(managed)?, arguments).await
        }
        Command::Receipts(command) => receipts::run(command, managed, whose).await,
        Command::Approvals(own) => {
            operator::with(whose, async |api| review::approvals(api, own).await).await
        }
        Command::Quarantine(own) => {
            operator::with(whose, async |api| review::quarantine(api, own).await).await
        }
        Command::Keys(own) => operator::with(whose, async |api| keys::run(api, own).await).await,
        Command::Tasks(own) => {
            operator::with(whose, async |api| manage::tasks(api, own).await).await
        }
        Command::Running { command } => {
            operator::with(whose, async |api| running::run(api, command).await).await
        }
        Command::Revoke(own) => {
            operator::with(whose, async |api| manage::revoke(api, own).await).await
        }
        Command::Revocations(own) => {
            operator::with(whose, async |api| manage::revocations(api, own).await).await
        }
        Command::Invalidate(own) => {
            operator::with(whose, async |api| manage::invalidate(api, own).await).await
        }
        Command::Backup { file } => {
            operator::with(whose, async |api| backup::backup(api, &file).await).await
        }
        Command::Reload => manage::reload(whose).await,
        Command::Replicas { command } => {
            operator::with(whose, async |api| replicas::run(api, command).await).await
        }
        Command::Signals => operator::with(whose, manage::signals).await,
        Command::Upstreams { command } => {
            operator::with(whose, async |api| upstreams::run(api, command).await).await
        }
        Command::Whoami => operator::with(whose, manage::whoami).await,
    }
}
