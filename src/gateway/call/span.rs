//! A call's span, and the trace context that goes on to the server. A span shows what a receipt
//! shows in clear, and no more.

use bytes::Bytes;
use http::HeaderMap;

use crate::{
    gateway::{context::RequestContext, fault::Fault},
    lease::{Execution, Flaw, Refusal},
    mcp::{Edits, Message, Method, Touches, quote},
    traces::{Span, Tracer},
};

const PARENT: &str = "traceparent";

pub(crate) struct CallSpan {
    span: Span,
    /// The client was given an error with this code, for this refusal.
    failed: Option<(i32, Option<Refusal>)>,
}

impl CallSpan {
    /// Returns `None` if the call is not traced.
    pub(crate) fn begin(
        context: &RequestContext,
        headers: &HeaderMap,
        message: Option<&Message>,
    ) -> Option<Box<Self>> {
        let tracer = context.services.tracer.as_ref()?;
        let params = message.and_then(Message::params);
        let in_body = params.and_then(|params| params.at(&["_meta", PARENT])?.as_str());
        let span =
            tracer.begin(in_body.as_deref().or_else(|| headers.get(PARENT)?.to_str().ok()))?;
        Some(Box::new(Self { span, failed: None }))
    }

    /// A program sees no headers, so it is told in `_meta`, like a server whose client used that.
    pub(crate) fn pass_on(
        &self,
        context: &RequestContext,
        method: &Method,
        headers: &mut HeaderMap,
        body: &mut Bytes,
    ) {
        let (parent, is_stdio) = (self.span.traceparent(), context.upstream.is_stdio());
        let Ok(value) = parent.as_str().try_into() else { return };
        headers.insert(PARENT, value);
        let may_have = is_stdio || memchr::memmem::find(body, PARENT.as_bytes()).is_some();
        if !may_have || method.touches == Touches::Plain {
            return;
        }
        let Ok(message) = Message::parse(body.to_vec(), context.limits().nesting) else { return };
        let Some(params) = message.params().filter(|params| params.is_object()) else { return };
        let mut edits = Edits::default();
        match params.get("_meta") {
            Some(meta) if meta.is_object() && (is_stdio || meta.get(PARENT).is_some()) => {
                edits.set(meta, PARENT, &quote(&parent));
            }
            None if is_stdio => {
                edits.set(params, "_meta", &format!(r#"{{"{PARENT}":"{parent}"}}"#))
            }
            _ => return,
        }
        *body = edits.apply(message.root());
    }

    /// Only the first fault reaches the client.
    pub(crate) fn note(&mut self, fault: &Fault) {
        self.failed.get_or_insert_with(|| fault.summary());
    }

    pub(crate) fn end(self, context: &RequestContext, execution: &Execution) {
        let (request, Some(tracer)) = (&execution.request, &context.services.tracer) else {
            return;
        };
        // The name of an unknown tool is whatever the caller made up.
        let is_known = request.flaw != Some(Flaw::UnknownTool);
        let tool = if is_known { request.question.access.tool() } else { None };
        let (code, refusal) = self.failed.unzip();
        let refusal = refusal.flatten();
        let attributes = [
            ("mcp.method.name", Some(request.method.to_owned())),
            ("gen_ai.tool.name", tool.map(Into::into)),
            ("leasegate.upstream", Some(context.upstream.name.to_string())),
            ("leasegate.mode", Some(context.upstream.settings.mode_name().into())),
            ("leasegate.execution", Some(execution.id.to_string())),
            ("leasegate.verdict", refusal.map(|refusal| refusal.verdict.as_str().into())),
            ("leasegate.receipt", refusal.and_then(|refusal| Some(refusal.receipt?.to_string()))),
            (Tracer::ERROR_TYPE, code.map(|code| code.to_string())),
        ];
        let name =
            tool.map_or_else(|| request.method.into(), |tool| format!("{} {tool}", request.method));
        let given = attributes.into_iter().filter_map(|(key, text)| Some((key, text?)));
        tracer.end(self.span, name, given.collect());
    }
}
