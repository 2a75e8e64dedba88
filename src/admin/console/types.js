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
 * @property {string[] | null} upstreams Those of an approver who is limited to some.
 * @property {KeyLimits | null} key_limits What a tenant's admin may put in a key.
 *
 * @typedef {Record<"groups" | "scopes", string[]> & Record<"principals" | "agents" | "purposes", string[] | null>} KeyLimits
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
 * @property {Drain | null} drain
 */

/**
 * @typedef {object} Drain
 * @property {"draining" | "drained"} state
 * @property {string} since
 * @property {string | null} operator
 * @property {string | null} reason
 * @property {Record<"calls" | "rounds" | "tasks" | "processes", number>} left
 * @property {number} unkept_results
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
 * @typedef {{ file: string, line: number | null, effect: string, text: string }} Rule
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
 * @property {Record<string, unknown>} [before] This and the next are a key's.
 * @property {Record<string, unknown>} [after]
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
 * @property {Bar | null} barred
 * @property {string | null} obstacle
 *
 * @typedef {"own_call" | "own_key" | "other_upstream"} Bar Why this operator may not approve or declassify.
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
 * @property {Bar | null} barred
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

/**
 * @typedef {object} Key
 * @property {string} id
 * @property {"active" | "expired" | "revoked"} status
 * @property {boolean} ended It has expired, or is revoked for good.
 * @property {string} principal
 * @property {string | null} tenant
 * @property {string | null} agent
 * @property {string | null} purpose
 * @property {string[]} groups
 * @property {string[]} scopes
 * @property {string | null} created_at
 * @property {string | null} created_by
 * @property {string | null} expires_at
 * @property {string | null} updated_at
 * @property {string | null} rotated_at
 * @property {string[]} rotated_by
 * @property {string | null} last_used_at
 * @property {string | null} previous_expires_at When the secret from before the last rotation ends.
 * @property {string | null} previous_last_used_at
 *
 * @typedef {Key & { key: string, warnings: string[] }} IssuedKey
 * @typedef {{ field: string, name: string, suggestion: string | null, message: string, rows: number[] }} Question
 */

/**
 * @typedef {object} Import
 * @property {(Pick<Key, "principal" | "tenant" | "agent" | "purpose" | "groups" | "scopes" | "expires_at"> & { row: number })[]} keys
 * @property {number[]} skipped
 * @property {{ row: number | null, column: string | null, kind: string, message: string }[]} errors
 * @property {Question[]} questions
 * @property {string[]} warnings
 * @property {string | null} csv The new keys with their secrets, or null in a dry run.
 */

/**
 * @typedef {object} Permission
 * @property {"key" | "token" | "unseen"} credential
 * @property {string | null} key
 * @property {string[]} groups
 * @property {string | null} seen_at
 * @property {string} upstream
 * @property {"upstream" | "tool" | "method" | "prompt" | "resource"} kind
 * @property {string | null} tool
 * @property {boolean} [is_pattern]
 * @property {string[]} [except] The tools that match the pattern, and are denied.
 * @property {string[]} [tools] This and the next are only on a row that stands for several tools.
 * @property {number} [tool_count]
 * @property {string} action
 * @property {"allow" | "approval" | "depends"} verdict
 * @property {string[]} depends_on
 * @property {string[]} [resources] What a call may name, if only some resources are allowed.
 * @property {string[]} [except_resources]
 * @property {boolean} [cannot_connect]
 * @property {string[]} rules
 * @property {"enforce" | "observe" | "public"} mode
 * @property {"deny" | "approval" | "depends"} [would_be]
 *
 * @typedef {Caller & Permission} Access
 * @typedef {{ access: Access[], next: string | null, rules: Record<string, Rule>, notes: string[], gaps: string[], resources: string[] }} AccessPage
 */

/**
 * @typedef {object} Refused
 * @property {string} upstream
 * @property {"connect" | "tool" | "prompt" | "resource"} kind
 * @property {string | null} tool
 * @property {number} calls
 * @property {number} denied
 * @property {number} held
 * @property {number} withheld
 * @property {string} first
 * @property {string} last
 * @property {string[]} why
 * @property {string} receipt
 *
 * @typedef {Caller & Refused} Refusal
 */

export {};
