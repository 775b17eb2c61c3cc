-- Fills a lane's free slots. A worker calls it when an attempt has ended.
-- Arguments: lane; address and fence, of that attempt.
-- Answer: {tasks, 1 if that attempt was preempted}.
-- @include placement/placement
place(args.lane)
return { tasks, call('HGET', RECORD .. args.address, 'gave_way') == args.fence and 1 or 0 }
