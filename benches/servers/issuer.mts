// An issuer of tokens and security events, which also introspects. It runs in the harness's process.

import { generateKeyPairSync, randomUUID, sign, verify } from "node:crypto";

import { json, serve } from "../harness/http.mts";

export const AUDIENCE = "https://bench.example";

const { privateKey, publicKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
const dsaEncoding = "ieee-p1363";

/** The opaque tokens that are no longer active. Any other stands for the user of its name. */
export const inactive = new Set<string>();

export const ISSUER: string = await serve(({ url }, body, response) => {
  if (url === "/jwks") return json(response, { keys: [publicKey.export({ format: "jwk" })] });
  if (url === "/.well-known/openid-configuration") return json(response, { issuer: ISSUER, jwks_uri: `${ISSUER}/jwks` });
  if (url !== "/introspect") return response.writeHead(404).end();
  const token = new URLSearchParams(body).get("token") ?? "";
  json(response, { active: !inactive.has(token), sub: token, aud: AUDIENCE });
});

function signed(typ: string, claims: object): string {
  const own = { iss: ISSUER, aud: AUDIENCE, iat: Math.floor(Date.now() / 1000), jti: randomUUID() };
  const input = [{ alg: "ES256", typ }, { ...own, ...claims }].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${input}.${sign("sha256", Buffer.from(input), { key: privateKey, dsaEncoding }).toString("base64url")}`;
}

export function token(user: string, login = `login of ${user}`, claims: object = {}): string {
  const exp = Math.floor(Date.now() / 1000) + 3600;
  return signed("at+jwt", { sub: user, sid: login, client_id: "agent", groups: ["writers"], scope: "mcp read write", exp, ...claims });
}

export function sessionRevoked(user: string, login = `login of ${user}`): string {
  const sub_id = { format: "complex", user: { format: "iss_sub", iss: ISSUER, sub: user }, session: { format: "opaque", id: login } };
  return signed("secevent+jwt", { sub_id, events: { "https://schemas.openid.net/secevent/caep/event-type/session-revoked": {} } });
}

/** `undefined` unless the signature holds. */
export function userOf(jwt: string): string | undefined {
  const [header, claims = "", signature = ""] = jwt.split(".");
  if (!verify("sha256", Buffer.from(`${header}.${claims}`), { key: publicKey, dsaEncoding }, Buffer.from(signature, "base64url"))) return;
  return (JSON.parse(Buffer.from(claims, "base64url").toString()) as { sub: string }).sub;
}
