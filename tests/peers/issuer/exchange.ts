// The token exchange of RFC 8693, which oidc-provider lacks.

import { randomUUID, sign, verify } from "node:crypto";
import type { KeyObject } from "node:crypto";

import { errors } from "oidc-provider";
import type Provider from "oidc-provider";

export const TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token";
const SUBJECT_TYPES = [ACCESS_TOKEN, "urn:ietf:params:oauth:token-type:jwt"];
const PARAMETERS = ["subject_token", "subject_token_type", "resource", "audience", "scope"] as const;

export interface Signer {
  key: KeyObject;
  kid: string;
  alg: "RS256" | "ES256";
}

type Claims = Record<string, unknown>;

export function addTokenExchange(provider: Provider, signer: Signer, ttl: number): void {
  provider.registerGrantType(
    TOKEN_EXCHANGE,
    async (context) => {
      const params = context.oidc.params as Partial<Record<(typeof PARAMETERS)[number], string>>;
      if (!SUBJECT_TYPES.includes(params.subject_token_type ?? "")) throw new errors.InvalidRequest("unsupported subject_token_type");
      const now = Math.floor(Date.now() / 1000);
      const subject = verified(params.subject_token ?? "", signer);
      if (subject?.iss !== provider.issuer) throw new errors.InvalidRequest("subject_token is not from this issuer");
      if (!(Number(subject.exp) > now)) throw new errors.InvalidRequest("subject_token has expired");
      const aud = params.resource ?? params.audience;
      if (aud === undefined) throw new errors.InvalidTarget("resource or audience is required");

      const { iss, sub, sid, tenant } = subject;
      const client = context.oidc.client?.clientId;
      const scope = params.scope ?? subject.scope;
      const act = { sub: client, act: subject.act };
      const claims = { iss, sub, aud, sid, tenant, scope, act, client_id: client, jti: randomUUID(), iat: now, exp: now + ttl };
      context.body = { access_token: signed(claims, signer), issued_token_type: ACCESS_TOKEN, token_type: "Bearer", expires_in: ttl, scope };
    },
    [...PARAMETERS],
  );
}

export function signed(claims: object, { key, kid, alg }: Signer, header: object = { typ: "at+jwt" }): string {
  const input = [{ alg, kid, ...header }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${input}.${sign("sha256", Buffer.from(input), { key, dsaEncoding: "ieee-p1363" }).toString("base64url")}`;
}

function verified(token: string, { key }: Signer): Claims | undefined {
  const [header, payload = "", signature = ""] = token.split(".");
  const valid = verify("sha256", Buffer.from(`${header}.${payload}`), { key, dsaEncoding: "ieee-p1363" }, Buffer.from(signature, "base64url"));
  return valid ? (JSON.parse(Buffer.from(payload, "base64url").toString()) as Claims) : undefined;
}
