# docs/deployment.md says what to do for each. They take `instance` to be the node, as it is with
# the chart's PodMonitor or a static target, and the job's name to have "expertd" in it.
groups:
  - name: expertd
    rules:
      # The share of its time that the group's average rank waits for this one.
      - record: job_group_rank:expertd_waited_for:ratio5m
        expr: |
          sum by (job, group_job, group, rank) (rate(expertd_waited_for_seconds_total{part="peer"}[5m]))
          / on (job, group_job, group) group_left sum by (job, group_job, group) (expertd_local_ranks)
      - alert: ExpertdLateRank
        # Twice the mean of the others too, or ranks that take turns at being last would all fire.
        expr: |
          job_group_rank:expertd_waited_for:ratio5m > 0.2
          and job_group_rank:expertd_waited_for:ratio5m > 2 * (
              sum by (job, group_job, group) (job_group_rank:expertd_waited_for:ratio5m)
            - on (job, group_job, group) group_right job_group_rank:expertd_waited_for:ratio5m
          ) / on (job, group_job, group) group_left () (sum by (job, group_job, group) (expertd_local_ranks) - 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Group {{ $labels.group }}{{ with $labels.group_job }} of job {{ . }}{{ end }}
            spends {{ $value | humanizePercentage }} of its time waiting
            for rank {{ $labels.rank }}.
      - alert: ExpertdStall
        # Not `for`: a rank that is a little slow again and again is late, and no stall.
        expr: max by (job, group_job, group, rank) (expertd_stall_seconds) > 60
        labels: {severity: critical}
        annotations:
          summary: >-
            Group {{ $labels.group }}{{ with $labels.group_job }} of job {{ . }}{{ end }}
            has waited {{ $value | humanizeDuration }} for rank {{ $labels.rank }}.
      - alert: ExpertdGroupFailed
        expr: |
          sum by (job, instance) (
            increase(expertd_events_total{kind=~"group_failed|rank_masked"}[5m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: A group has failed, or lost a rank, on {{ $labels.instance }}.
      - alert: ExpertdShardUnserved
        expr: max by (job, pool, shard) (expertd_pool_unserved_seconds) > 60
        labels: {severity: critical}
        annotations:
          summary: >-
            Requests have waited {{ $value | humanizeDuration }} for a server of shard
            {{ $labels.shard }} of pool {{ $labels.pool }}.
      - alert: ExpertdDeadPeer
        # Each peer has this series, by its name. The peer_lost event would fire at every update.
        expr: |
          count by (job, peer) (
              max by (job, instance, peer) (max_over_time(expertd_peer_fell_back[1h]))
            unless on (job, instance, peer) expertd_peer_fell_back
            and on (job, instance) expertd_peers
          )
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.peer }} is lost to {{ $value }} of its peers.
      - alert: ExpertdDown
        expr: max by (job, instance) (up{job=~".*expertd.*"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The daemon of {{ $labels.instance }} does not answer.
      - alert: ExpertdDeviceFault
        expr: max by (job, instance) (expertd_device_fault) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A GPU or NIC of {{ $labels.instance }} has failed.
      - alert: ExpertdCongestion
        # Not pause, which InfiniBand counts in ticks.
        expr: |
          sum by (job, instance, device, kind) (rate(expertd_port_events_total{kind!="pause"}[5m])) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.device }} of {{ $labels.instance }} has {{ $value | humanize }}
            {{ $labels.kind }} a second.
      - alert: ExpertdQuotaNearlyUsed
        # Only memory: a tenant that has as many groups as it may is as it was planned.
        expr: |
          max by (job, instance, tenant) (expertd_quota_used{resource="memory"} / expertd_quota_limit) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Tenant {{ $labels.tenant }} uses {{ $value | humanizePercentage }} of its memory on
            {{ $labels.instance }}.
      - alert: ExpertdQuotaRefused
        expr: sum by (job, instance, tenant, resource) (increase(expertd_quota_refusals_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} was refused {{ $labels.resource }} on {{ $labels.instance }}.
      - alert: ExpertdCertificateExpiring
        expr: min by (job) (expertd_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A daemon's certificate expires in {{ $value | humanizeDuration }}.
