-- When every slot is taken, a generation with a much better claim gets the slot of another.
-- @include accounts/metrics, lifecycle/record, lifecycle/transitions, placement/placement
-- @include placement/slots, placement/turns
local PATIENCE_MS = 500 -- how long it waits for a slot to come free first
local RESPITE_MS, RESPITE_TOKENS = 2000, 16 -- what one that was preempted is then left to run for
local SEARCH_MS = 1000
local LEAD = 512 -- a lead in tokens that counts as much
local CLAIMANTS, RIVALS, YOUNGEST = 8, 3, 16 -- how far each search goes

-- `own` and `rival` are the shares of two keys, or of two owners of one key.
local function has_better_claim(own, rival, is_new)
  if (own.held + 0.5) / own.weight < (rival.held - 0.5) / rival.weight then
    -- The swap evens out the slots, so it is never swapped back.
    return own.held == 0 or own.served <= rival.served
  end
  -- They can't be evened out, and go by turns. End users with one reply each are left in peace.
  return rival.takes_turns and own.held / own.weight < rival.held / rival.weight
    and rival.served - own.served > (is_new and own.held == 0 and 0 or LEAD)
end

local function may_preempt(g, claimant)
  if not g or g.state ~= 'running' or g.reserved or not g.holder then return false end
  if g.job ~= 'generate' then return false end -- any other job is over in a moment
  local worker = member(g.holder)
  local tokens_then, claimed_at, isolated = read_fields(RECORD .. g.address, 'gave_way_after',
    'claimed_at', ISOLATED)
  local is_resting = tokens_then
    and (now < claimed_at + RESPITE_MS or g.tokens < tokens_then + RESPITE_TOKENS)
  return not is_resting and isolated ~= '1' and worker and worker.serving and not worker.barred
    and worker.taken <= worker.slots and can_continue(worker, claimant)
end

-- In one search, every claimant asks the same of the same rivals.
local answers = {}
local function once(read, lane, tag)
  answers[read] = answers[read] or {}
  answers[read][tag] = answers[read][tag] or read(lane, tag)
  return answers[read][tag]
end

local function biggest_holders(lane, above)
  return call('ZRANGE', of(HOLDERS, above, lane), 0, RIVALS - 1, 'REV')
end

local function youngest_jobs(lane, owner)
  local jobs = call('ZRANGE', of(HOLDS, owner, lane), 0, YOUNGEST - 1, 'REV')
  for i, address in ipairs(jobs) do
    jobs[i] = { address, tonumber(call('HGET', RECORD .. address, 'class')) or NORMAL_RANK }
  end
  return jobs
end

local function standing(lane, tag)
  local own = share(lane, tag)
  own.waits = call('EXISTS', of(LINE, tag, lane)) == 1
  return own
end

-- An owner's youngest generation that can make room for the claimant, and has no better class.
local function youngest(owner, claimant, least_class)
  for _, job in ipairs(once(youngest_jobs, claimant.lane, owner)) do
    local g = job[2] >= least_class and with_placement(load(job[1]))
    if may_preempt(g, claimant) then return g end
  end
end

local function find_room(claimant)
  local lane, key, owner = claimant.lane, key_tag(claimant.address), owner_of(claimant.address)
  local is_new = claimant.tokens == 0
  local function least_class(tag, rival_tag)
    local own, rival = once(standing, lane, tag), once(standing, lane, rival_tag)
    rival.takes_turns = tag == key or rival.waits
    return claimant.class + (has_better_claim(own, rival, is_new) and 0 or 1)
  end

  for _, rival_key in ipairs(once(biggest_holders, lane, '')) do
    local class = rival_key ~= key and least_class(key, rival_key)
    for _, rival_owner in ipairs(class and once(biggest_holders, lane, rival_key) or {}) do
      local g = youngest(rival_owner, claimant, class)
      if g then return g end
    end
  end
  for _, rival_owner in ipairs(once(biggest_holders, lane, key)) do
    local g = rival_owner ~= owner
      and youngest(rival_owner, claimant, least_class(owner, rival_owner))
    if g then return g end
  end
end

local function claimants(lane)
  local found = call('ZRANGE', FIRST .. lane, 1, BAND, 'BYSCORE', 'LIMIT', 0, CLAIMANTS)
  for _, key in ipairs(call('ZRANGE', of(TURNS, '', lane), 0, CLAIMANTS - 1)) do
    for _, owner in ipairs(call('ZRANGE', of(TURNS, key, lane), 0, 1)) do
      found[#found + 1] = first_of(of(LINE, owner, lane))
    end
  end
  return found
end

-- The one that is preempted is fenced out like any other, and waits at its own rank. If none is,
-- this returns when to search again.
local function preempt_once(lane)
  local again = now + SEARCH_MS
  answers = {}
  for _, address in ipairs(claimants(lane)) do
    local claimant = load_waiting(lane, address)
    local is_due = claimant and now - claimant.queued_at >= PATIENCE_MS
    local g = is_due and find_room(claimant)
    if g then
      local worker = member(g.holder)
      set(g, 'gave_way', g.fence, 'gave_way_after', g.tokens)
      enqueue(g, false, g.rank)
      tally(g.model, 'gave_way', '')
      reserve(claimant, worker)
      return nil
    elseif claimant and not is_due then
      again = math.min(again, claimant.queued_at + PATIENCE_MS)
    end
  end
  return again
end

-- A search is costly, so one that finds nobody is repeated only rarely, or when a job queues.
function preempt(lane)
  local shares = of(SHARE, '', lane)
  if not is_contended(lane) or now < (tonumber(call('HGET', shares, 'search_at')) or 0) then return end
  for _ = 1, CLAIMANTS do
    local again = preempt_once(lane)
    if again then
      call('HSET', shares, 'search_at', again)
      return call('PEXPIRE', shares, LONGEST_MS)
    end
  end
end
