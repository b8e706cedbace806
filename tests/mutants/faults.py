"""Known faults. Each is a list of edits: a file in src, a text that occurs there once, and what replaces it."""

# The reference model must find these.
IN_THE_RULES = {
    "a_moved_slot_does_not_wait_for_its_old_queue": [
        ("shard/slots/order.rs", "&& !self.has_passed(*stay),", "&& !self.has_passed(*stay) && false,"),
    ],
    "a_parked_key_goes_on_in_its_new_queue": [
        ("shard/slots/order.rs", ".any(is_left_behind) {", ".any(is_left_behind) && false {"),
    ],
    "a_first_listener_misses_earlier_sends": [
        ("shard/stock/offsets.rs", "_ if self.is_young(group, queue) => Some(Start::Earliest),", ""),
    ],
    "a_clients_own_offset_passes_messages": [
        ("shard/stock/offsets.rs", "if self.is_ahead(id, member, offset) {", "if false {"),
        (
            "shard/stock/pull.rs",
            "Reader::Starting if pull.offset <= progress => Window::at(progress),",
            "Reader::Starting => Window::at(pull.offset),",
        ),
    ],
    "a_new_leader_lets_every_lease_lapse": [
        ("shard/mod.rs", "groups.for_each(|group| group.renew_all(now.steady));", ""),
    ],
    "a_pull_rests_on_a_grant_that_is_not_committed": [
        ("shard/stock/pull.rs", "pulled.group.into_iter().for_each(|group| self.rest_on(group));", ""),
    ],
    "a_lapsed_holder_keeps_its_cache": [
        ("shard/stock/locks.rs", "self.note_lapse(id);", ""),
    ],
    "ship_runs_after_a_failed_pay": [
        ("shard/stock/give_up.rs", "if caches_followers {", "if false {"),
    ],
    "go_runs_two_loops": [
        ("shard/stock/library.rs", "Language::Java | Language::Go)", "Language::Java)"),
    ],
    "another_message_with_the_same_id_is_given_up": [
        ("shard/stock/give_up.rs", " && original.plain_body().ok() == body", ""),
        ("shard/stock/give_up.rs", "matches.pop().filter(|_| matches.is_empty())", "matches.pop()"),
    ],
    "a_reset_to_the_earliest_loses_a_backlog": [
        ("shard/progress/reset.rs", "cursor > self.state.queue(id.queue).start", "true"),
    ],
    "a_redrive_after_a_filter_change_delivers_nothing": [
        ("shard/failures/dead_letters.rs", "if !self.state.filter_of(lane).wants(copy.tag()) =>", "if false =>"),
    ],
    "a_refused_filter_takes_over_after_a_restart": [
        (
            "shard/stock/members.rs",
            "found.is_active(member) || (is_due_back && self.link(group, member) != Link::Left)",
            "self.link(group, member) == Link::Open",
        ),
        (
            "shard/membership/filters.rs",
            "Role::Pop { .. } | Role::Session { .. } => true,",
            "Role::Pop { .. } => true, Role::Session { .. } => group.live.members[&member].session != 0,",
        ),
    ],
    "two_shards_accept_different_filters": [
        ("shard/membership/filters.rs", "if shards.len() > 1 { shards } else { Vec::new() }", "Vec::new()"),
    ],
    "members_with_different_topics_each_take_every_queue": [
        ("shard/stock/shares.rs", "oldest.is_none_or(|(_, oldest)| same_topics(oldest, found))", "true"),
    ],
    "a_retry_reaches_another_topics_listener": [
        ("shard/failures/retries.rs", "Some(topic) if !reads(&topic) => Addressee::Another,", ""),
    ],
    "a_poll_goes_on_after_a_lost_answer": [
        ("shard/delivery/dispatch.rs", "get_or_insert(connection) != connection", "insert(connection) != connection"),
    ],
    "a_question_about_an_offset_makes_a_group": [
        (
            "shard/stock/offsets.rs",
            "let asker = self.stock_member(name, address);",
            "self.group_on_first_use(name, || crate::shard::catalog::implicit_group(name, Default::default()))?;"
            "let asker = self.stock_member(name, address);",
        ),
    ],
    "a_refused_join_makes_a_group": [
        (
            "shard/membership/members.rs",
            "let (name, known) = self.group_to_join(group, member);",
            "self.group_on_first_use(group, || implicit_group(group, ordering))?;"
            "let (name, known) = self.group_to_join(group, member);",
        ),
    ],
}

# The cluster simulation must find these. The first four are stalls.
IN_THE_CLUSTER = {
    "a_leader_whose_disk_hangs_stays": [
        ("broker/stall.rs", "Some(successor) if passed_by =>", "Some(successor) if passed_by && false =>"),
    ],
    "a_replica_with_peers_writes_on_rafts_task": [
        ("broker/writer.rs", "(alone && self.backlog.is_empty()", "(self.backlog.is_empty()"),
    ],
    "a_commit_wakes_no_consumer": [
        ("broker/sequencer.rs", "core.waiters.wake(Interest::Topic(queue.topic));", ""),
    ],
    "a_returning_replica_unseats_the_leader": [
        ("broker/raft.rs", "enable_pre_vote: Some(true),", "enable_pre_vote: Some(false),"),
    ],
    "an_entry_is_acknowledged_before_its_sync": [
        (
            "broker/writer.rs",
            "inbox.callbacks.push(callback);",
            "callback.io_completed(Ok(()));",
        ),
    ],
    "retention_takes_unread_messages": [
        ("shard/progress/retention.rs", "below = below.min(self.cursor_or_start(LaneId { group, queue }, None)?);", ""),
    ],
    "a_checkpoint_forgets_the_producers": [
        ("shard/state/mod.rs", "self.readers.clear();", "self.readers.clear(); self.producers.clear();"),
    ],
}
