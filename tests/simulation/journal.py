"""A journal that commits late, in batches, and sometimes fails. Like the store, it then tries again."""

from anvil.core.records import CallBegan, CallEnded, LandingBegan, Replied


class SeededJournal:
    def __init__(self, dice, history, stage, committed):
        self.written = list(committed)
        self.committed = committed  # All that a kill leaves.
        self._dice = dice
        self._history = history
        self._stage = stage
        self._waiting = []

    def write(self, lane, records, then=None):
        for record in records:
            self.written.append((lane, record))
            self._see_written(record)
        self._waiting.append((records, then, len(self.written)))
        if not self._history.scenario.commit_delays:
            self._commit()
        elif len(self._waiting) == 1:
            self._plan_commit()

    def _plan_commit(self):
        self._stage.after(self._dice.choice(self._history.scenario.commit_delays), self._commit)

    def _commit(self):
        history, size = self._history, self._dice.randint(1, len(self._waiting))
        batch, self._waiting = self._waiting[:size], self._waiting[size:]
        error = "The disk is full." if self._dice.random() < history.scenario.journal_failures else None
        moment = history.note(f"journal: {error or 'commits'}")
        if error:
            history.mishaps.append(moment)
        else:
            for row in self.written[len(self.committed) : batch[-1][2]]:
                self.committed.append(row)
                self._see_stored(row[1], moment)
        for records, then, _ in batch:
            for record in records:
                if isinstance(record, CallEnded):
                    call = history.cards[record.card_id]
                    call.acknowledged, call.stored = moment, not error
            if then:
                then(error)
        if self._waiting:
            self._plan_commit()

    def _see_written(self, record):
        history = self._history
        if isinstance(record, Replied):
            for card, position in zip(record.cards, record.order, strict=True):
                call = history.cards[card.id] = history.calls[record.reply.calls[position].provider_data]
                call.card = card.id
        elif isinstance(record, CallEnded):
            call = history.cards[record.card_id]
            call.results.append(record.outcome)
            call.answered = min(call.answered, history.note(f"{call} results in {record.outcome.text!r:.90}"))

    def _see_stored(self, record, moment):
        if isinstance(record, Replied) and record.cards:
            self._history.steps[record.reply.provider_data].stored = True
        elif isinstance(record, LandingBegan):
            self._history.cards[record.card_id].landing.announced = moment
        elif isinstance(record, CallBegan):
            self._history.cards[record.card_id].start_stored = moment
