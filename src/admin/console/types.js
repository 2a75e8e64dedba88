// What the admin API answers, as far as the console reads it. Times are RFC 3339.

/**
 * @typedef {"view" | "approve" | "audit" | "manage"} Right
 * @typedef {"issuer" | "principal" | "tenant" | "agent" | "session"} Name
 * @typedef {Partial<Record<Name | "purpose", string | null>>} Caller
 */

/**
 * @typedef {object} Me
 * @property {string} name
 * @property {string[]} roles
 * @property {Right[]} rights
 * @property {string | null} tenant
 * @property {string} version
 * @property {string} replica
 * @property {string[]} observed
 * @property {boolean} receipts_writable
 * @property {number} receipts_days_left
 * @property {(string | null)[]} over_receipt_share
 */

/**
 * @typedef {{ searched: string[], missing: string[] }} Replicas
 * @typedef {{ replicas?: Replicas, gaps?: string[] }} Coverage What an answer says that it lacks.
 * @typedef {{ name: string, is_this: boolean, url: string | null, seen_at: string | null, problem: string | null }} Replica
 */

/**
 * @typedef {object} Sink
 * @property {string} name
 * @property {string} replica
 * @property {string} destination
 * @property {string} format
 * @property {boolean} reveal
 * @property {string} status
 * @property {number} lag_lines
 * @property {number} lag_seconds
 * @property {number} lost_lines
 * @property {string | null} last_delivery_at
 * @property {string | null} failing_since
 * @property {string | null} failure
 */

/**
 * @typedef {object} Upstream
 * @property {string} name
 * @property {string} transport
 * @property {"enforce" | "observe" | "public"} mode
 * @property {"ok" | "failing" | "unused"} status
 * @property {string | null} last_answer_at
 * @property {string | null} last_failure_at
 * @property {string | null} last_failure
 * @property {string | null} failing_since
 * @property {string[]} failing_at
 * @property {number} calls
 * @property {number} streams
 */

/**
 * @typedef {object} Receipt
 * @property {"decision" | "event"} type
 * @property {string} id
 * @property {number} seq
 * @property {string} time
 * @property {string} replica
 * @property {string} [upstream]
 * @property {string} [verdict]
 * @property {string} [would_be]
 * @property {string} [method]
 * @property {string} [tool]
 * @property {{ checkpoint: string, policy: string, flaw?: string, leased?: boolean, observed?: boolean }} [facts]
 * @property {string} [execution]
 * @property {string} [task]
 * @property {string} [grant]
 * @property {string} [denial]
 * @property {string} [step]
 * @property {{ items: number, denied: number }} [list]
 * @property {string} [outcome] This and the next three are only on a call's row.
 * @property {number} [duration_ms]
 * @property {number} [repeats]
 * @property {{ polls: number, rechecks: number, refusals: number }} [folded]
 * @property {number} [readAt] When the console read it.
 * @property {string} [policy]
 * @property {string} [event]
 * @property {string} [cause]
 * @property {string} [about]
 * @property {Caller} [subjects] Keyed hashes.
 * @property {Revealed | null} [revealed] Null once its key is erased.
 * @property {string[]} [explanation]
 * @property {Rule[]} [rules]
 *
 * @typedef {{ file: string, line: number, effect: string, text: string }} Rule
 * @typedef {{ receipts: Receipt[], next: string | null, progress: { done: number, total: number }, replicas: Replicas }} ReceiptPage
 */

/**
 * @typedef {object} Secrets
 * @property {string[]} [resources]
 * @property {string[]} [allowed_items]
 * @property {string[]} [denied_items]
 * @property {Record<string, unknown>} [facts]
 * @property {string} [destination]
 * @property {string} [operator]
 * @property {string} [reason]
 * @property {string} [approved_by]
 * @property {string} [approved_at]
 * @property {string} [denied_by]
 * @property {Details} [details]
 *
 * @typedef {Caller & Secrets} Revealed
 */

/**
 * @typedef {object} Details Those of an event. Each kind has further members of its own.
 * @property {{ name: string, change: string }[]} [files]
 * @property {Rule[]} [added]
 * @property {Rule[]} [removed]
 * @property {{ name: string, change: string, from?: unknown, to?: unknown }[]} [settings]
 * @property {number} [added_count] The counts hold even if the lists were cut.
 * @property {number} [removed_count]
 * @property {number} [settings_count]
 * @property {string} [problem]
 * @property {string} [via]
 * @property {boolean} [first]
 * @property {boolean} [cut]
 */

/**
 * @typedef {object} LeaseRecord
 * @property {string} task
 * @property {string} status
 * @property {string} upstream
 * @property {string | null} tool
 * @property {string} status_at
 * @property {string | null} replica
 * @property {string} work
 * @property {string} mode
 * @property {string | null} authorization_model_id
 * @property {string | null} policy_hash
 * @property {string | null} data_revision
 * @property {string | null} minimum_data_revision
 * @property {string | null} request_hash
 * @property {{ class: string, id: string | null }[]} parents
 * @property {string[]} allowed_actions
 * @property {string[]} allowed_resource_classes
 * @property {string[]} allowed_egress_destinations
 * @property {string} issued_at
 * @property {string} valid_until
 * @property {string | null} credential_issued_at
 * @property {string | null} credential_expires_at
 * @property {string | null} owner_seen_at
 * @property {string} created_at
 * @property {string} expires_at
 * @property {string | null} last_invalidation_event
 * @property {number} cancellation_epoch
 * @property {{ cause: string, at: string, server: string } | null} cancel
 * @property {string} commit_policy
 * @property {string} disclosure_policy
 *
 * @typedef {Caller & Coverage & LeaseRecord} Task
 */

/**
 * @typedef {object} Asked
 * @property {string} id
 * @property {string} status
 * @property {string} upstream
 * @property {string} kind
 * @property {string} name
 * @property {string} effect
 * @property {{ arguments: string, other_params?: string, bytes: number, cut: boolean, redacted: boolean, recently_read: string[] } | null} view
 * @property {string} created_at
 * @property {string} expires_at
 * @property {number} uses_left
 * @property {string | null} reason
 * @property {"approved" | "denied" | null} decision
 * @property {string | null} decided_by
 * @property {string | null} decided_at
 * @property {{ name: string, value: string }[]} summary
 * @property {number} summary_omits
 * @property {boolean} own
 *
 * @typedef {Caller & Asked} Approval
 */

/**
 * @typedef {object} Withheld
 * @property {string} id
 * @property {string | null} task
 * @property {string} upstream
 * @property {string | null} tool
 * @property {string | null} receipt
 * @property {number} bytes
 * @property {string} created_at
 * @property {string} expires_at
 * @property {string} kept_until
 * @property {string} execution
 * @property {"withheld" | "declassified" | "expired"} status
 * @property {{ by: string | null, at: string | null, reason: string, holds: boolean } | null} declassification
 * @property {string | null} obstacle
 * @property {boolean} own
 *
 * @typedef {Caller & Withheld} Held
 */

/**
 * @typedef {object} Revocation
 * @property {string} id
 * @property {string} kind
 * @property {Caller} subject
 * @property {string | null} [resource]
 * @property {number | null} [min_revision]
 * @property {string | null} [created_by]
 * @property {string | null} [reason]
 * @property {boolean} may_lift
 * @property {string} created_at
 */

/**
 * @typedef {object} Stopped
 * @property {number} streams_closed
 * @property {number} calls_cancelled
 * @property {string[]} tasks_cancelled
 * @property {string[]} sealed_tasks
 * @property {number} [cancels_owed]
 */

/**
 * @typedef {object} Work
 * @property {string} id
 * @property {"call" | "stream" | "session" | "process"} kind
 * @property {string} replica
 * @property {string} upstream
 * @property {string} started_at
 * @property {string | null} method
 * @property {string | null} tool
 * @property {string | null} task
 * @property {string | null} mcp_session
 * @property {number | null} calls
 * @property {number | null} pid
 *
 * @typedef {Caller & Work} Running
 */

/**
 * @typedef {Partial<Record<"principal" | "tenant" | "agent" | "upstream" | "tool" | "day", string | null>>} Group
 * @typedef {Group & Record<"calls" | "reads" | "allowed" | "refused" | "pending", number> & { first: string, last: string, erased?: boolean }} Usage
 * @typedef {{ usage: Usage[], total: number, oldest: string | null, complete_since: string | null, replicas: Replicas }} UsageAnswer
 */

export {};
