// An OpenID provider whose access tokens are JWTs whenever a `resource` is named. Its clients:
//   agent    secret `secret`; client credentials
//   desktop  public; the code flow, back to /callback on any loopback port
//   gateway  secret `secret`; client credentials, token exchange, and the code flow back to $REDIRECTS
// The code flow needs PKCE, takes any login name as `sub`, and always gives a refresh token, good for one use.
//
// POST /token takes, beside `grant_type=client_credentials`, `resource` and `scope`:
//   claims   a JSON object laid over the token's payload; null removes a claim
//   ttl      the lifetime in seconds
//   format   `opaque`, for a token that can be introspected and revoked
// POST /sign takes `{"header": …, "claims": …}`, and signs them. It stands in for a transmitter of signals.
// ALG is RS256 (the default) or ES256. Each start makes a new key, so a restart is a rotation.
// TTL is the lifetime of access tokens other than agent's. TENANT becomes a claim in users' tokens.
// REGISTRATION=1 lets clients register themselves. RECEIVED names a file that logs token and introspection requests.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { appendFileSync } from "node:fs";
import type { RequestListener } from "node:http";
import { json } from "node:stream/consumers";

import Provider, { errors } from "oidc-provider";
import type { KoaContextWithOIDC } from "oidc-provider";

import { clients } from "./issuer/clients.ts";
import { addTokenExchange, signed } from "./issuer/exchange.ts";
import { listen } from "./listen.ts";

const SCOPES = ["mcp", "read", "write"];
const DEFAULT_TTL_SECONDS = 3600;
const DAY_SECONDS = 86_400;

const ttl = Number(process.env.TTL ?? DEFAULT_TTL_SECONDS);
if (!Number.isInteger(ttl) || ttl < 1) throw new Error(`TTL must be a positive integer, not ${process.env.TTL}`);
const alg = process.env.ALG ?? "RS256";
if (alg !== "RS256" && alg !== "ES256") throw new Error(`ALG must be RS256 or ES256, not ${alg}`);

/** Reads the raw form, since the provider drops parameters that it does not know. */
function formField(context: KoaContextWithOIDC, name: string): string | undefined {
  const value = context.oidc.body?.[name];
  return typeof value === "string" ? value : undefined;
}

function isAgent(context: KoaContextWithOIDC): boolean {
  return context.oidc.client?.clientId === "agent";
}

function isOpaque(context: KoaContextWithOIDC): boolean {
  return formField(context, "format") === "opaque";
}

function lifetime(context: KoaContextWithOIDC): number {
  const seconds = Number(formField(context, "ttl") ?? (isAgent(context) ? DEFAULT_TTL_SECONDS : ttl));
  if (!Number.isInteger(seconds) || seconds < 1) throw new errors.InvalidRequest("ttl must be a positive integer");
  return seconds;
}

function extraClaims(context: KoaContextWithOIDC): object {
  try {
    return JSON.parse(formField(context, "claims") ?? "{}") as object;
  } catch {
    throw new errors.InvalidRequest("claims must be JSON");
  }
}

/** Every client but agent may have whatever scopes it asks for, so that a test can name its own. */
function resourceScopes(context: KoaContextWithOIDC): string {
  if (isAgent(context)) return SCOPES.join(" ");
  const { params, entities } = context.oidc;
  const asked = String(params?.scope ?? entities.AuthorizationCode?.scope ?? entities.RefreshToken?.scope ?? "");
  const own = asked.split(" ").filter((scope) => !["", "openid", "offline_access"].includes(scope));
  return [...new Set([...SCOPES, ...own])].join(" ");
}

/** Appends a token request to `log`, whether or not it was granted. */
function record(log: string | undefined, context: KoaContextWithOIDC): void {
  if (!log) return;
  const entry = {
    grant_type: formField(context, "grant_type") ?? null,
    client_id: context.oidc.client?.clientId ?? null,
    resource: formField(context, "resource") ?? null,
    scope: formField(context, "scope") ?? null,
    audience: formField(context, "audience"),
  };
  appendFileSync(log, `${JSON.stringify(entry)}\n`);
}

function start(port: number, alg: "RS256" | "ES256"): RequestListener {
  const [kid, log] = [randomUUID(), process.env.RECEIVED];
  const { privateKey } =
    alg === "RS256" ? generateKeyPairSync("rsa", { modulusLength: 2048 }) : generateKeyPairSync("ec", { namedCurve: "P-256" });
  const provider = new Provider(`http://127.0.0.1:${port}`, {
    jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid, alg, use: "sig" }] },
    cookies: { keys: [randomUUID()] },
    scopes: SCOPES,
    clients,
    clientDefaults: { id_token_signed_response_alg: alg },
    findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId, tenant: process.env.TENANT }) }),
    claims: { openid: ["sub", "tenant"] },
    extraTokenClaims(context, token) {
      if (token.kind === "AccessToken") return { sid: token.sid, tenant: process.env.TENANT };
      return isOpaque(context) ? { ...extraClaims(context) } : undefined;
    },
    pkce: { required: () => true },
    issueRefreshToken: (_, client) => client.grantTypeAllowed("refresh_token"),
    rotateRefreshToken: true,
    expiresWithSession: () => false,
    // The defaults of these two, and of each lifetime below, print a notice on standard output.
    clientBasedCORS: () => false,
    renderError(context, error) {
      context.body = error;
    },
    features: {
      devInteractions: { enabled: true },
      registration: { enabled: process.env.REGISTRATION === "1" },
      clientCredentials: { enabled: true },
      introspection: { enabled: true, allowedPolicy: () => true },
      revocation: { enabled: true },
      resourceIndicators: {
        enabled: true,
        useGrantedResource: () => true,
        getResourceServerInfo: (context, audience) => ({
          audience,
          scope: resourceScopes(context),
          accessTokenFormat: isOpaque(context) ? "opaque" : "jwt",
          jwt: { sign: { alg } },
        }),
      },
    },
    ttl: {
      ClientCredentials: lifetime,
      AccessToken: ttl,
      IdToken: DEFAULT_TTL_SECONDS,
      Interaction: DEFAULT_TTL_SECONDS,
      RefreshToken: DAY_SECONDS,
      Grant: DAY_SECONDS,
      Session: DAY_SECONDS,
    },
    formats: {
      customizers: {
        jwt(context, _, jwt) {
          for (const [name, value] of Object.entries(extraClaims(context))) jwt.payload[name] = value ?? undefined;
        },
      },
    },
  });
  // Otherwise only a client with back-channel logout gets a `sid`.
  provider.Client.prototype.includeSid = () => true;
  const signer = { key: privateKey, kid, alg } as const;
  addTokenExchange(provider, signer, ttl);
  provider.use(async (context, next) => {
    if (context.path === "/sign") {
      const { header, claims } = (await json(context.req)) as { header: object; claims: object };
      context.body = signed(claims, signer, header);
      return;
    }
    if (context.path === "/token/introspection" && log) appendFileSync(log, '"introspection"\n');
    await next();
  });
  provider.on("grant.success", (context) => record(log, context));
  provider.on("grant.error", (context) => record(log, context));
  provider.on("server_error", (_, error) => console.error(error));

  const handle = provider.callback();
  return (request, response) => void handle(request, response);
}

await listen((port) => start(port, alg));
