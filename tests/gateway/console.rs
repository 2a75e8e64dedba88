//! The console, in each browser.

use crate::support::*;

async fn play(browser: &str) {
    let _alone = HEAVY.lock().await;
    let mut scenes = command(&program("console.ts", &[&binary(), browser]));
    scenes.env(browser.to_uppercase(), tool(browser)).env("REDIS_SERVER", tool("redis-server"));
    let output = tokio::time::timeout(15 * PATIENCE, scenes.output()).await.unwrap().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[tokio::test]
async fn operators_use_every_page_in_chromium() {
    play("chromium").await;
}

#[tokio::test]
async fn operators_use_every_page_in_firefox() {
    play("firefox").await;
}
