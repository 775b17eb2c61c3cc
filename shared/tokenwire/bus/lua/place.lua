-- Fills a model's free slots. A worker calls it when an attempt has ended.
-- Arguments: model; address and fence, of that attempt.
-- Answer: {tasks, 1 if that attempt gave way}.
place(args.model)
return { tasks, call('HGET', RECORD .. args.address, 'gave_way') == args.fence and 1 or 0 }
