//! Finding the folders that a program's command line and variables name.

use std::{
    collections::BTreeMap,
    mem::take,
    path::{Path, PathBuf},
};

use super::{
    OwnFiles,
    named::{By, Named, expand},
    spellings,
};
use crate::target::tidy;

const CONTAINERS: [&str; 3] = ["docker", "podman", "nerdctl"];
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ksh", "ash"];
/// Up to the server's name, their arguments say where its code is.
const LAUNCHERS: [&str; 13] = [
    "node", "bun", "go", "python", "python3", "uv", "uvx", "poetry", "pipx", "npm", "npx", "pnpm",
    "yarn",
];
/// After one of these, a launcher's next word is still the server's code.
const RUNNERS: [&str; 4] = ["run", "exec", "tsx", "ts-node"];
/// They run the command that follows their own arguments.
const WRAPPERS: [&str; 8] = ["env", "nice", "nohup", "setsid", "stdbuf", "sudo", "timeout", "tini"];
/// The flags by which other programs are told where their code is.
const OWN_CODE: [(&str, &str); 4] =
    [("java", "-cp"), ("java", "-classpath"), ("java", "--class-path"), ("dotnet", "--project")];
const MAX_DEPTH: usize = 8;
const MOVES_TO: [&str; 4] = ["--directory", "--dir", "--cwd", "-C"];
const NAMES_CODE: [&str; 6] =
    ["--project", "--prefix", "--from", "--spec", "--with", "--with-editable"];
/// Variables that say where a program's code, settings or scratch files are.
const RUNTIME_VARIABLES: [&str; 11] = [
    "PATH",
    "PYTHONPATH",
    "NODE_PATH",
    "CLASSPATH",
    "GOPATH",
    "LD_LIBRARY_PATH",
    "VIRTUAL_ENV",
    "PWD",
    "TMPDIR",
    "TMP",
    "TEMP",
];

#[derive(Default)]
pub(crate) struct Reach(pub(super) Vec<Named>);

/// A folder, and a file of the gateway's that it would show.
pub(crate) struct Exposure {
    folder: PathBuf,
    own: PathBuf,
    is_others: bool,
    /// What names the folder, in words and as `not_folders` would have it.
    by: String,
    name: Option<String>,
}

impl Reach {
    /// What a program's arguments and variables name. Running in a folder does not name it.
    pub(crate) fn of(
        program: &str,
        arguments: &[String],
        env: &BTreeMap<String, String>,
        start: &Path,
    ) -> Self {
        let mut reach = Self::default();
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        reach.add_command(program, &arguments, start, 0);
        if runs_container(file_name(program), &arguments) {
            return reach;
        }
        for (name, value) in env {
            let (by, name) = (By::Variable(name.clone()), name.to_uppercase());
            let is_runtime = RUNTIME_VARIABLES.contains(&&*name)
                || name.ends_with("HOME")
                || name.starts_with("XDG_");
            if !is_runtime {
                reach.0.extend(Named::all_in(value, &by, start));
            }
        }
        reach
    }

    pub(crate) fn with(mut self, roots: impl IntoIterator<Item = PathBuf>) -> Self {
        let named = |path| Named { path, text: String::new(), by: By::Roots };
        self.0.extend(roots.into_iter().map(named));
        self
    }

    pub(crate) fn without(mut self, not_folders: &[String]) -> Self {
        self.0.retain(|named| !not_folders.iter().any(|own| Some(&**own) == named.name()));
        self
    }

    /// This blocks.
    pub(crate) fn resolved(&self) -> impl Iterator<Item = PathBuf> {
        self.readings().map(|(_, path)| path)
    }

    /// This blocks. To name one of the gateway's files itself, such as a key, is to share it.
    pub(crate) fn exposure(&self, own: &OwnFiles) -> Option<Exposure> {
        self.readings().filter(|(_, path)| !path.is_file()).find_map(|(named, folder)| {
            let found = if folder.is_dir() { own.overlap(&folder) } else { own.below(&folder) }?;
            let is_others = !own.paths().any(|own| own == found);
            let (by, name) = (named.to_string(), named.name().map(Into::into));
            Some(Exposure { own: found.to_owned(), is_others, folder, by, name })
        })
    }

    /// Some servers drop `..` before they follow links, and others after.
    pub(super) fn readings(&self) -> impl Iterator<Item = (&Named, PathBuf)> {
        self.0.iter().flat_map(|named| {
            let both = [tidy(&named.path), named.path.clone()].into_iter();
            both.filter_map(move |path| Some((named, spellings(&path).last()?)))
        })
    }

    /// `depth` counts the scripts and wrappers around it.
    fn add_command(&mut self, program: &str, arguments: &[&str], start: &Path, depth: usize) {
        let name = file_name(program);
        if runs_container(name, arguments) {
            return self.0.extend(Named::mounted(arguments, start));
        }
        let (mut start, mut launching, mut before) =
            (start.to_owned(), LAUNCHERS.contains(&name), "");
        let (mut rest, goes_deeper) = (arguments, depth < MAX_DEPTH);
        let mut is_npms = name == "npm";
        while let Some((&word, after)) = rest.split_first() {
            let is_flag = word.starts_with('-');
            let (flag, value) = match word.split_once('=') {
                Some(pair) if is_flag => pair,
                _ => (before, word),
            };
            let is_wrapped = SHELLS.contains(&file_name(word))
                || (WRAPPERS.contains(&name)
                    && LAUNCHERS.iter().chain(&CONTAINERS).any(|own| *own == file_name(word)));
            // Up to `--`, npm takes its own flags wherever they stand.
            is_npms &= word != "--";
            if goes_deeper && takes_script(name, flag, launching) {
                self.add_script(value, &start, depth + 1);
            } else if goes_deeper && is_wrapped {
                return self.add_command(word, after, &start, depth + 1);
            } else if launching && MOVES_TO.contains(&flag) {
                start = start.join(value);
            } else if launching {
                launching = is_flag || NAMES_CODE.contains(&flag) || RUNNERS.contains(&word);
            } else if word.is_empty() && !before.starts_with('-') {
                // The reference filesystem server takes it for the working folder.
                self.0.push(Named { path: start.clone(), text: String::new(), by: By::Argument });
            } else if !(OWN_CODE.contains(&(name, flag)) || (is_npms && flag == "--prefix")) {
                let is_value = flag.starts_with('-') && flag != "--" && (!is_flag || value != word);
                let by = if is_value { By::Flag(flag.into()) } else { By::Argument };
                self.0.extend(Named::all_in(attached_path(word).unwrap_or(word), &by, &start));
            }
            (before, rest) = (if word.contains('=') { "" } else { word }, after);
        }
    }

    /// Reads plain commands. What a script computes cannot be known.
    fn add_script(&mut self, script: &str, start: &Path, depth: usize) {
        let mut start = start.to_owned();
        for command in commands(script) {
            let words: Vec<_> =
                command.iter().map(String::as_str).skip_while(|own| *own == "exec").collect();
            match words.as_slice() {
                ["cd", folder] => start = expand(folder, &start),
                [program, arguments @ ..] => self.add_command(program, arguments, &start, depth),
                [] => {}
            }
        }
    }
}

impl Exposure {
    /// For the log, since the folder may have a caller's name.
    pub(crate) fn without_names(&self) -> String {
        let (whose, own) = (self.whose(), self.own.display());
        format!(
            "a caller's name or a link leads the server to {whose} {own}; give it another folder"
        )
    }

    fn whose(&self) -> &'static str {
        if self.is_others { "a gateway's" } else { "the gateway's own" }
    }

    pub(crate) fn with_remedy(&self, remedy: &str) -> String {
        let Self { by, name, .. } = self;
        let (folder, own) = (self.folder.display(), self.own.display());
        let whose = self.whose();
        let other = name.iter().map(|name| {
            format!("; if that value is not a folder that it serves, set `not_folders = [{name:?}]` for the upstream in a config")
        });
        let other: String = other.collect();
        format!(
            "{by} gives the server the folder {folder}, so it would serve {whose} {own}; {remedy}{other}"
        )
    }
}

/// Whether the command line shows all that the container gets of this machine.
fn runs_container(program: &str, arguments: &[&str]) -> bool {
    let hides_mounts =
        |word: &&str| matches!(*word, "compose" | "exec") || word.starts_with("--volumes-from");
    CONTAINERS.contains(&program)
        && arguments.contains(&"run")
        && !arguments.iter().any(hides_mounts)
}

fn file_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// Whether the value of this flag is a command line.
fn takes_script(program: &str, flag: &str, is_launching: bool) -> bool {
    match program {
        "npx" | "npm" => is_launching && matches!(flag, "-c" | "--call"),
        "su" | "runuser" | "flock" | "script" => matches!(flag, "-c" | "--command"),
        "env" => matches!(flag, "-S" | "--split-string"),
        _ => SHELLS.contains(&program) && flag.starts_with('-') && flag.ends_with('c'),
    }
}

/// Returns the path that is attached to a short flag, as in `-d/srv`.
fn attached_path(word: &str) -> Option<&str> {
    let rest = word.strip_prefix('-')?.strip_prefix(|c: char| c.is_ascii_alphabetic())?;
    rest.starts_with(['.', '/', '~']).then_some(rest)
}

/// The words of each command in a shell's script, without their quotes.
fn commands(script: &str) -> Vec<Vec<String>> {
    let (mut all, mut words, mut word, mut quote) = (Vec::new(), Vec::new(), String::new(), None);
    for next in script.chars().chain(['\n']) {
        let ends_command = matches!(next, ';' | '&' | '|' | '\n');
        match quote {
            Some(open) if open == next => quote = None,
            None if matches!(next, '"' | '\'') => quote = Some(next),
            None if ends_command || next.is_whitespace() => {
                words.extend(Some(take(&mut word)).filter(|word| !word.is_empty()));
                all.extend(ends_command.then(|| take(&mut words)));
            }
            _ => word.push(next),
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_gate(line: &[&str]) -> bool {
        let arguments: Vec<_> = line[1..].iter().map(|word| word.to_string()).collect();
        let Reach(paths) = Reach::of(line[0], &arguments, &BTreeMap::new(), Path::new("/srv/gate"));
        paths.iter().any(|named| Path::new("/srv/gate").starts_with(tidy(&named.path)))
    }

    #[test]
    fn a_folder_is_found_however_it_is_passed() {
        for line in [
            &["npx", "-y", "server", "."][..],
            &["server", "data", ""],
            &["server", "--root=data/.."],
            &["server", "--allow", "/data, /srv"],
            &["server", r#"{"roots":["./"]}"#],
            &["server", "file:///srv/gate"],
            &["docker", "run", "-v", "/srv:/work:ro", "image"],
            &["docker", "run", "--mount", "type=bind,src=/srv/gate,dst=/work", "image"],
            &["uvx", "server", "--directory", "."],
            &["uv", "--directory", "code", "run", "server", ".."],
            &["/bin/sh", "-lc", r#"cd data && exec server "$PWD/..""#],
            &["env", "A=1", "sh", "-c", "exec server ."],
            &["timeout", "9", "bash", "-c", "sh -c 'server .'"],
            &["env", "-S", "server ."],
            &["npx", "-y", "-c", "server ."],
            &["server", "-d."],
            &["server", "--stdio-server", "."],
            &["server", "Server=db;Files=."],
            &["sudo", "podman", "run", "-iv", ".:/work", "image"],
            &["docker", "run", "--volume=/srv:/work", "image"],
            &["docker", "run", "-v/srv:/work", "image"],
            &["docker", "run", "--volumes-from", "other", "image", "/srv"],
            &["npm", "start", "--", "--prefix", "."],
            &["python3", "-m", "server", "."],
            &["dotnet", "run", "--project", "code", "--", "."],
        ] {
            assert!(names_gate(line), "{line:?}");
        }
    }

    #[test]
    fn running_in_a_folder_does_not_name_it() {
        for line in [
            &["server", "data"][..],
            &["node", "."],
            &["go", "run", "."],
            &["env", "A=1", "node", "."],
            &["python3", "."],
            &["npm", "start", "--prefix", "/srv/gate"],
            &["server", "--vhost", "/", "--host=.", "Server=.;Database=x"],
            &["docker", "run", "-v", "/data:/srv", "-w", "/", "image", "/srv"],
            &["sudo", "docker", "run", "--mount", "src=/data,dst=/srv", "image", "."],
            &["npx", "tsx", "."],
            &["java", "-cp", ".", "Main"],
            &["dotnet", "run", "--project", "."],
            &["python", "-c", "print(text.replace('a', '/', 1), '.')"],
            &["sh", "-c", r#"exec sed 's/"a":"[^"]*",//; s/"b"/"c"/'"#],
            &["uv", "--directory", "/srv/gate", "run", "server.py"],
            &["uvx", "--from=.", "server"],
            &["server", "--prefix", "", "https://example.com/", "Be brief."],
            &["sh", "-c", ". ./env; cd /srv/gate && exec node ."],
        ] {
            assert!(!names_gate(line), "{line:?}");
        }
    }
}
