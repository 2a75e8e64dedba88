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
 * @property {string} [policy]
 * @property {string} [event]
 * @property {string} [cause]
 * @property {string} [about]
 * @property {Caller} [subjects] Keyed hashes.
 * @property {Revealed | null} [revealed] Null once its key is erased.
 * @property {string[]} [explanation]
 * @property {{ file: string, line: number, effect: string, text: string }[]} [rules]
 *
 * @typedef {Caller & { resources?: string[], operator?: string, reason?: string, approved_by?: string }} Revealed
 * @typedef {{ receipts: Receipt[], next: string | null, progress: { done: number, total: number } }} ReceiptPage
 */

/**
 * @typedef {object} LeaseRecord
 * @property {string} task
 * @property {string} status
 * @property {string} upstream
 * @property {string | null} tool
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
 * @typedef {Caller & LeaseRecord} Task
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
 * @property {string | null} declassified
 *
 * @typedef {Caller & Withheld} Held
 */

/**
 * @typedef {object} Revocation
 * @property {string} id
 * @property {string} kind
 * @property {Caller} subject
 * @property {string | null} [resource]
 * @property {string | null} [min_revision]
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

export {};
