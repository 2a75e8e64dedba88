//! Starting a gateway through another program.

use std::{fs, process::Stdio};

use super::*;

impl Gateway {
    /// Starts the gateway as the last words of `launcher`.
    pub async fn serve_under(&mut self, launcher: &[&str]) {
        let [address, admin] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        self.edit_config("127.0.0.1:0", &admin);
        let own = [&binary(), "serve", "--listen", &address];
        let mut command =
            command(&Vec::from_iter(launcher.iter().chain(&own).map(|w| w.to_string())));
        command.current_dir(&self.folder).envs(self.env.clone()).stdin(Stdio::null());
        let [out, log] = ["out", "log"].map(|name| fs::File::create(self.path(name)).unwrap());
        let mut child = command.stdout(out).stderr(log).spawn().unwrap();
        wait("the gateway starts", async || {
            assert!(child.try_wait().unwrap().is_none(), "{}", self.read("log"));
            self.read("out").contains("  Admin  ")
        })
        .await;
        (self.base, self.admin) = (format!("http://{address}"), format!("http://{admin}"));
        self.child = Some(child);
    }
}
