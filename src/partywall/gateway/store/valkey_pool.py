"""A pool of places as the store keeps it: one hash, and the scripts that change it.

| Field | Value |
|---|---|
| A held place's index | `epoch.holder|lease end in ms|`, and then `!` if a former holder may still touch the place |
| A free place's index | `|time left in microseconds|tag`. A place with no tag has no field |
| `waits:replica:range` | `time of that replica's oldest wait in ms|end of this claim in ms` |
"""

import json
from typing import NamedTuple

from partywall.gateway.store.valkey_link import SERVER_MILLISECONDS, ScriptCall

LEASE_SECONDS = 5.0
_LEASE = int(LEASE_SECONDS * 1000)
_CLAIM = 500

_PLACE = """
local function parse(value)
  local holder, time, tag = string.match(value or '|0|', '^(.-)|(%d+)|(.*)')
  return holder, tonumber(time), tag
end
local function is(holder, id) return string.sub(holder, -#id) == id end
"""
# This makes the same choices as LocalLeases, however the calls are split into batches.
_APPLY = f"""{SERVER_MILLISECONDS}{_PLACE}
local epoch, replica, steps = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local fields, ahead, claims, all = {{}}, {{}}, {{}}, redis.call('HGETALL', KEYS[1])
local latest = t[1] * 1000000 + t[2]
for i = 1, #all, 2 do
  local who, range = string.match(all[i], '^waits:(.-):(.*)')
  local since, ends = string.match(all[i + 1], '^(%d+)|(%d+)$')
  if not who then
    fields[all[i]] = all[i + 1]
    latest = math.max(latest, tonumber(string.match(all[i + 1], '^|(%d+)') or 0))
  elseif who == replica then claims[range] = {{tonumber(since), tonumber(ends)}}
  elseif tonumber(ends) < now then redis.call('HDEL', KEYS[1], all[i])
  else
    -- By place, since ranges overlap: a canary asks for one of the slots that tenants share.
    local start, stop = string.match(range, '^(%d+)%-(%d+)$')
    for index = tonumber(start), tonumber(stop) - 1 do
      ahead[index] = math.min(ahead[index] or math.huge, tonumber(since))
    end
  end
end
local function write(index, value)
  fields[tostring(index)] = value
  if value then redis.call('HSET', KEYS[1], index, value) else redis.call('HDEL', KEYS[1], index) end
end

local granted, waiting, full = {{}}, {{}}, {{}}
local function take(step)
  if full[step.range] then return false end
  local best, rank, found
  for index = step.start, step.stop - 1 do
    local holder, time, tag = parse(fields[tostring(index)])
    if (holder == '' or time < now) and step.since <= (ahead[index] or math.huge) then
      if holder ~= '' or string.sub(tag, 1, #step.prefix) ~= step.prefix then tag = '' end
      tag = string.sub(tag, #step.prefix + 1)
      local own = tag == step.tag and -1 or tag == '' and 0 or time
      if not rank or own < rank then best, rank, found = index, own, tag end
      if rank == -1 then break end
    end
  end
  if not best then full[step.range] = true; return false end
  write(best, string.format('%s.%s|%.0f|', epoch, step.holder, now + {_LEASE}))
  granted[#granted + 1] = {{step.holder, best, found}}
  return true
end
local function leave(step)
  local holder, time, tag = parse(fields[tostring(step.place)])
  if is(holder, step.holder) then
    latest = latest + 1
    write(step.place, step.tag ~= '' and tag == '' and string.format('|%.0f|%s', latest, step.tag) or nil)
  elseif step.verified then
    write(step.place, holder ~= '' and string.format('%s|%.0f|!', holder, time) or nil)
  end
  full = {{}}
  for i, waiter in ipairs(waiting) do
    if take(waiter) then return table.remove(waiting, i) end
  end
end
for _, step in ipairs(steps) do
  if step.place then leave(step) else
    step.range, step.since = step.start .. '-' .. step.stop, step.since > 0 and step.since or now
    if not take(step) then waiting[#waiting + 1] = step end
  end
end

local claimed = {{}}
for _, step in ipairs(waiting) do
  local claim = claims[step.range]
  if not claimed[step.range] and not (claim and claim[1] == step.since and claim[2] > now + {_CLAIM // 2}) then
    write('waits:' .. replica .. ':' .. step.range, string.format('%.0f|%.0f', step.since, now + {_CLAIM}))
  end
  claimed[step.range] = true
end
for range in pairs(claims) do
  if not claimed[range] then write('waits:' .. replica .. ':' .. range, nil) end
end
return {{now, granted}}"""
# A holder whose lease was lost is still at work, so it takes the place back unless that has been granted anew.
_RENEW = f"""{SERVER_MILLISECONDS}{_PLACE}
local epoch, kept = ARGV[1] .. '.', {{}}
for i = 2, #ARGV, 2 do
  local holder, time, tag = parse(redis.call('HGET', KEYS[1], ARGV[i]))
  local mine = is(holder, ARGV[i + 1])
  if mine or time < now or string.sub(holder, 1, #epoch) ~= epoch then
    local value = string.format('%s%s|%.0f|%s', epoch, ARGV[i + 1], now + {_LEASE}, mine and tag or '')
    redis.call('HSET', KEYS[1], ARGV[i], value)
  end
  kept[#kept + 1] = mine and 1 or 0
end
return kept"""


class Take(NamedTuple):
    holder: str
    start: int
    stop: int
    tag: str
    prefix: str
    """A stored tag counts only if it begins with this prefix."""
    since: int
    """This is the store's time in milliseconds when the caller began to wait, or 0 on its first try."""


class Leave(NamedTuple):
    holder: str
    place: int
    tag: str
    verified: bool
    """If a verified lease turns out to be lost, the place's present holder also leaves it with no tag."""


def apply(pool: str, epoch: str, replica: str, steps: list[Take | Leave]) -> ScriptCall:
    """The script returns the store's time, and the holder, index and previous tag of each grant."""
    return ScriptCall(_APPLY, f"seats:{pool}", (epoch, replica, json.dumps([step._asdict() for step in steps])))


def renew(pool: str, epoch: str, holders: list[tuple[int, str]]) -> ScriptCall:
    """The script returns, for each index and holder, whether the store still had the lease."""
    return ScriptCall(_RENEW, f"seats:{pool}", (epoch, *(part for pair in holders for part in pair)))
