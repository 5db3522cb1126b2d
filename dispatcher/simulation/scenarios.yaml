# What `headroom simulate` runs when given no file. docs/placement.md lists the keys.
scenarios:
  - name: equal
    machines: &equal [{count: 8, capacity: 16}]
    sessions: {load: 0.75}

  - name: mixed-costs
    machines: *equal
    sessions: &mixed
      load: 0.6
      kinds: &kinds [{cost: 0.45, share: 45}, {cost: 1, share: 45}, {cost: 4, share: 10}]

  - name: unequal-backends
    machines: &unequal [{count: 4, capacity: 8}, {count: 2, capacity: 16}, {count: 2, capacity: 32}]
    sessions: *mixed

  - name: noisy-neighbours
    machines: *unequal
    sessions: *mixed
    neighbours: {load: 0.5}

  - name: bursts
    machines: *unequal
    sessions: {load: 0.6, kinds: *kinds, burst: 8}
    neighbours: {load: 0.5}

  - name: shared-gpus
    machines: [{count: 2, capacity: 16, pods: 4}, {count: 2, capacity: 16, pods: 2}, {count: 4, capacity: 16}]
    sessions: {load: 0.6, kinds: *kinds, burst: 4}

  - name: late-readings
    machines: *unequal
    sessions: *mixed
    readings: {delay: 10s}

  - name: rough-readings
    machines: *unequal
    sessions: *mixed
    readings: {noise: 0.15}

  - name: short-sessions
    machines: *unequal
    sessions: {load: 0.65, kinds: *kinds, lasting: 5s, ramp: 0.2s}
    duration: 6m
    warmUp: 1m

  - name: large-fleet
    machines: [{count: 24, capacity: 8}, {count: 16, capacity: 16}, {count: 8, capacity: 32}]
    sessions: {load: 0.75, kinds: *kinds}
    duration: 8m
    warmUp: 3m

  - name: power-returns
    machines: [{count: 4, capacity: 12}, {count: 4, capacity: 24}, {count: 3, capacity: 40}]
    readyWithin: 90s
    sessions: {atOnce: 200}
    readings: {delay: 10s}
    policy: {whenFull: Wait}
    duration: 10m
    warmUp: 0
