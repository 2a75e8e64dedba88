-- wrk script: calls one tool in one session and checks every answer.
-- Arguments: TOOL TOKEN SESSION TEXT BYTES [PEOPLE]. The file PEOPLE has a token, a session and a document's
-- number on each line, which then call in turn.
-- The last line of output is "GOOD BAD SECONDS MEDIAN_MICROSECONDS".

local body, ending, bytes, headers
-- Above the ids with which the session was opened.
local id = 100
local threads, people = {}, {}

-- Global, because done() runs in another interpreter and can only fetch globals.
good, bad = 0, 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  ending, bytes = args[4] .. '"}', tonumber(args[5])
  -- Each call of `file` names another document, so that no question repeats.
  local more = args[1] == "file" and (',"doc":"%d-%%d"'):format(os.time()) or bytes > 0 and ',"bytes":' .. bytes or ""
  if args[6] then
    more = ',"doc":"%d"'
    for line in io.lines(args[6]) do
      local token, session, document = line:match("(%S+) (%S+) (%d+)")
      table.insert(people, { "Bearer " .. token, session, tonumber(document) })
    end
  end
  local arguments = ('{"text":"%s"%s}'):format(args[4], more)
  body = ('{"jsonrpc":"2.0","id":%%d,"method":"tools/call","params":{"name":"%s","arguments":%s}}'):format(args[1], arguments)
  headers = {
    ["Accept"] = "application/json, text/event-stream",
    ["Authorization"] = "Bearer " .. args[2],
    ["Content-Type"] = "application/json",
    ["Mcp-Protocol-Version"] = "2025-11-25",
    ["Mcp-Session-Id"] = args[3],
  }
end

function request()
  id = id + 1
  local document = id
  if #people > 0 then
    headers["Authorization"], headers["Mcp-Session-Id"], document = unpack(people[id % #people + 1])
  end
  return wrk.format("POST", nil, headers, body:format(id, document))
end

function response(status, _, answer)
  local tail = answer:sub(-400)
  if status == 200 and #answer > bytes and tail:find(ending, 1, true) and not tail:find('"isError":true', 1, true) then
    good = good + 1
  else
    if bad == 0 then
      io.stderr:write(("first bad answer: HTTP %d %s\n"):format(status, tail))
    end
    bad = bad + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local passed, failed = 0, errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    passed = passed + thread:get("good")
    failed = failed + thread:get("bad")
  end
  print(("%d %d %f %d"):format(passed, failed, summary.duration / 1e6, latency:percentile(50)))
end
