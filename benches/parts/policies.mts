// What policies that cannot apply add to a fresh decision.

import { compare } from "../harness/load.mts";
import { sized } from "../harness/options.mts";
import { paragraph, spread } from "../harness/page.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { differences, median } from "../harness/statistics.mts";

const APPLICABLE = 10;

function policySet(count: number): string {
  const policy = (_: unknown, number: number): string => {
    if (number === 0) return "permit (principal, action, resource);";
    if (number === 1) return 'forbid (principal, action, resource) when { resource == Resource::"document:payroll" };';
    if (number < APPLICABLE) return `forbid (principal, action, resource) when { principal.scopes.contains("barred ${number}") };`;
    return number % 2
      ? `permit (principal in Group::"team ${number}", action == Action::"read", resource);`
      : `forbid (principal, action, resource == Tool::"tool ${number}") unless { principal in Group::"finance" };`;
  };
  return Array.from({ length: count }, policy).join("\n");
}

export default async function policies(): Promise<string> {
  const server = await startFixedServer();
  const [few, many] = [await startRig(server, { policy: policySet(APPLICABLE) }), await startRig(server, { policy: policySet(1000) })];
  const targets = {
    leased: { program: few.program, url: few.url() },
    few: { program: few.program, url: few.url(), tool: "fresh" },
    many: { program: many.program, url: many.url(), tool: "fresh" },
  };
  const of = await compare(targets, sized(5, 1), 1);
  const [small, big] = [differences(of("few"), of("leased")), differences(of("many"), of("leased"))];
  if (median(small) <= 0) throw new Error("a fresh decision seemed to cost nothing; the machine is too busy");
  return paragraph(
    `A fresh decision adds ${spread(small, "µs")} of CPU with ${APPLICABLE} policies,`,
    `and ${spread(big, "µs")} with 1,000, of which ${APPLICABLE} can apply.`,
  );
}
