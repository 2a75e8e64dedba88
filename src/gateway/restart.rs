//! Telling a model that its server has restarted, in the one place that it is sure to read.

use bytes::Bytes;
use serde_json::json;

use super::call::Call;
use crate::{
    clock,
    lease::Table,
    mcp::{Edits, Json, Touches},
};

const NOTICE: &str = "Note from the gateway: the server has restarted and lost its state, such as \
    what earlier calls selected or opened. This result comes from the new process. Set up again \
    what you rely on.";

impl Call {
    /// Whether the owner may have had a process at an earlier gateway, as far as this one knows.
    pub(super) fn may_have_restarted(&self) -> bool {
        let marks = self.visit.upstream.marks(&self.route);
        self.method.touches == Touches::Tool
            && marks.is_some_and(|marks| !marks.has_looked(self.visit.caller.owner))
    }

    /// Comes before the decision, since it waits for the store.
    pub(super) async fn look_for_restart(&self) {
        let mark = self.visit.authority().store.get(Table::Notes, &self.mark_name()).await;
        if let Some(marks) = self.visit.upstream.marks(&self.route) {
            marks.found(self.visit.caller.owner, !matches!(mark, Ok(None)));
        }
    }

    /// It is stored for a tenth longer than a session lasts, so that most calls write nothing.
    fn leave_mark(&self) {
        let (visit, time) = (&self.visit, self.visit.core.settings.limits.session_time);
        let marks = visit.upstream.marks(&self.route);
        if marks.is_some_and(|marks| marks.is_due(visit.caller.owner, time / 10)) {
            let (store, name) = (visit.authority().store.clone(), self.mark_name());
            let until = Some(clock::after(time + time / 10));
            tokio::spawn(async move { store.put(Table::Notes, &name, String::new(), until).await });
        }
    }

    fn mark_name(&self) -> String {
        let parts = [&self.visit.caller.owner.0, self.visit.upstream.name.as_bytes()];
        format!("served/1/{}", self.visit.authority().secret.digest("served", &parts))
    }

    /// `answer` is ready to be sent, so no projection drops the notice and no cache keeps it.
    pub(super) fn tell_of_restart(&self, answer: Bytes) -> Bytes {
        let upstream = &self.visit.upstream;
        if self.method.touches != Touches::Tool {
            return answer;
        }
        self.leave_mark();
        if !upstream.answered_tool(&self.route) {
            return answer;
        }
        let nesting = self.visit.core.settings.limits.nesting;
        let Ok(json) = Json::parse(answer.to_vec(), nesting) else { return answer };
        let Some(content) = json.root().at(&["result", "content"]).filter(|own| own.is_array())
        else {
            return answer;
        };
        let notice = json!({ "type": "text", "text": NOTICE }).to_string();
        let blocks: Vec<_> = content.items().map(|block| block.raw()).chain([&*notice]).collect();
        let mut edits = Edits::default();
        edits.replace(content, format!("[{}]", blocks.join(",")));
        upstream.told_of_restart(&self.route);
        edits.apply(json.root())
    }
}
