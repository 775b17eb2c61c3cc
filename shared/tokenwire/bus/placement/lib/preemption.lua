-- When every slot is taken, a generation with a much better claim gets the slot of another.
-- @include accounts/metrics, lifecycle/record, lifecycle/transitions, placement/placement
-- @include placement/slots, placement/turns
local PATIENCE_MS = 500 -- how long it waits for a slot to come free first
local RESPITE_MS, RESPITE_TOKENS = 2000, 16 -- what one that was preempted is then left to run for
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
  if g.lane ~= g.model then return false end -- any other job is over in a moment
  local worker = member(g.holder)
  local tokens_then, claimed_at, isolated = read_fields(RECORD .. g.address, 'gave_way_after',
    'claimed_at', ISOLATED)
  local is_resting = tokens_then
    and (now < claimed_at + RESPITE_MS or g.tokens < tokens_then + RESPITE_TOKENS)
  return not is_resting and isolated ~= '1' and worker and worker.serving and not worker.barred
    and worker.taken <= worker.slots and can_continue(worker, claimant)
end

local function biggest_holders(lane, above)
  return call('ZRANGE', of(HOLDERS, above, lane), 0, RIVALS - 1, 'REV')
end

-- An owner's youngest generation that can make room for the claimant, and has no better class.
local function youngest(owner, claimant, least_class)
  local holds = of(HOLDS, owner, claimant.lane)
  for _, address in ipairs(call('ZRANGE', holds, 0, YOUNGEST - 1, 'REV')) do
    local class = tonumber(call('HGET', RECORD .. address, 'class')) or NORMAL_RANK
    local g = class >= least_class and with_placement(load(address))
    if may_preempt(g, claimant) then return g end
  end
end

local function find_room(claimant)
  local lane, key, owner = claimant.lane, key_tag(claimant.address), owner_of(claimant.address)
  local is_new = claimant.tokens == 0
  local function least_class(tag, rival_tag)
    local rival = share(lane, rival_tag)
    rival.takes_turns = tag == key or call('EXISTS', of(LINE, rival_tag, lane)) == 1
    return claimant.class + (has_better_claim(share(lane, tag), rival, is_new) and 0 or 1)
  end

  for _, rival_key in ipairs(biggest_holders(lane, '')) do
    local class = rival_key ~= key and least_class(key, rival_key)
    for _, rival_owner in ipairs(class and biggest_holders(lane, rival_key) or {}) do
      local g = youngest(rival_owner, claimant, class)
      if g then return g end
    end
  end
  for _, rival_owner in ipairs(biggest_holders(lane, key)) do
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

-- The one that is preempted is fenced out like any other, and waits at its own rank.
local function preempt_once(lane)
  for _, address in ipairs(claimants(lane)) do
    local claimant = load_waiting(lane, address)
    local g = claimant and now - claimant.queued_at >= PATIENCE_MS and find_room(claimant)
    if g then
      local worker = member(g.holder)
      set(g, 'gave_way', g.fence, 'gave_way_after', g.tokens)
      enqueue(g, false, g.rank)
      tally(g.model, 'gave_way', '')
      reserve(claimant, worker)
      return true
    end
  end
end

function preempt(lane)
  for _ = 1, CLAIMANTS do
    if not preempt_once(lane) then return end
  end
end
