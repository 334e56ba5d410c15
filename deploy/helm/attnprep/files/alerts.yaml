groups:
  - name: attnprep
    rules:
      - alert: AttnprepDown
        expr: up{job="attnprep"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The service does not answer.
          action: Read the end of its log, which says why it stopped or what it waits for.
      - alert: AttnprepGone
        # A pod that is gone has no `up` at all.
        expr: |
          max by (namespace, pod, container) (max_over_time(up{job="attnprep",pod!=""}[1h]))
            unless max by (namespace, pod, container) (up{job="attnprep"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A pod has gone, and its cache with it.
          action: Unless you scaled down, read the StatefulSet's events. This ends by itself after an hour.
      - alert: AttnprepNotReady
        expr: attnprep_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The service runs but takes no work.
          action: If its log says that it waits for memory, restart the engine, which still maps the old cache. If it was drained, stop it or run `attnprep drain --resume`.
      - alert: AttnprepRestarted
        # A replaced pod keeps its name, but is a new instance.
        expr: |
          changes(attnprep_start_time_seconds{pod=""}[15m]) > 0
            or changes(max by (namespace, pod, container) (attnprep_start_time_seconds{pod!=""})[1h:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The service restarted, and lost all that no keeper or snapshot held.
          action: Read the previous container's log. After a device error, check the node's log for Xid errors.
      - alert: AttnprepKeeperLost
        expr: attnprep_keeper_lost == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No keeper holds the caches, so they would end with the service.
          action: Read the keeper's log, and start it again. Do not restart the service meanwhile.
      - alert: AttnprepCacheRefused
        expr: attnprep_refused_caches > 0
        labels: {severity: warning}
        annotations:
          summary: The keeper holds a cache that the service could not adopt.
          action: Run `attnprep caches` for the reason. Go back to the release that made it, or delete it to free its memory.
      - alert: AttnprepSnapshotNotLoaded
        expr: attnprep_snapshots_skipped + attnprep_snapshot_skipped_sequences > 0
        labels: {severity: warning}
        annotations:
          summary: The last start left saved sequences on the disk.
          action: The log gives the cause. Correct it and restart, or delete them with `attnprep snapshots`.
      - alert: AttnprepCallsFailing
        # RESOURCE_EXHAUSTED is back-pressure. The alerts on pools and the workspace cover that.
        expr: |
          sum without (code) (rate(attnprep_rpc_failures_total{code!~"NOT_FOUND|CANCELLED|RESOURCE_EXHAUSTED"}[5m]))
            / sum without (code, method) (rate(attnprep_rpcs_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of RPCs fail.
          action: The service's log has each failure's method, request id and message, which names the field or the limit.
      - alert: AttnprepIndicesDropped
        expr: sum without (kind) (increase(attnprep_faults_total{kind!="non_finite"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Kernels dropped slots, positions or indices that were out of range.
          action: Some tokens lack context. The dashboard shows which input is wrong; suspect the engine's last upgrade.
      - alert: AttnprepNonFiniteValues
        expr: increase(attnprep_faults_total{kind="non_finite"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The engine sent rows with a NaN or an infinity.
          action: Check its weights and activation scales, and release the sequences that ran meanwhile.
      - alert: AttnprepStepsFailing
        expr: |
          increase(attnprep_stalls_total[10m]) > 0
            or increase(attnprep_plan_failures_total[10m]) > 0
            or sum without (outcome) (increase(attnprep_sequence_steps_total{outcome="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Work was aborted because the engine stalled or died.
          action: Committed tokens are safe. The service's log names the client. If the engine was only slow, raise --stall_timeout.
      - alert: AttnprepStepStuck
        expr: |
          attnprep_uncommitted_steps > 0
            unless sum without (outcome) (increase(attnprep_sequence_steps_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A step is scheduled, and none has ended for five minutes.
          action: The engine or its scheduler hangs. Restart it, and have it call Recover.
      - alert: AttnprepPoolNearlyFull
        expr: attnprep_pool_used_pages / attnprep_pool_pages > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A page pool is over 95% full.
          action: Release or export idle sequences. If the other pools have room, correct the cache's expected_context.
      - alert: AttnprepWorkspaceNearlyFull
        expr: attnprep_workspace_used_bytes / attnprep_workspace_capacity_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The workspace is over 90% full.
          action: If attnprep_leases keeps growing, the engine leaks results. Otherwise raise --workspace_mib.
