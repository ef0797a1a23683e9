package gallop

import "github.com/gallop-ml/gallop/checkpoint"

// rerun notices a finished run that was started again, as after a change of its data. It would end well, and
// give the old weights as its result.
type rerun struct {
	from  *checkpoint.Info // the checkpoint that the job began with, or nil
	saved bool             // so the program meant to train, and not only to evaluate or export
}

func (a *Accelerator) noteRerun(info *checkpoint.Info) {
	if l := a.handover.life; l == nil || l.generation.Number == 0 { // a recovery may well come after the last update
		a.rerun = rerun{from: info}
	}
}

func (a *Accelerator) warnOfRerun() {
	if r := a.rerun; a.IsMain() && r.saved && r.from != nil && r.from.Step > 0 && r.from.Step == a.updates {
		a.logger.Warn("nothing was trained, as the run had already finished: train for longer, or use another folder to start afresh",
			"checkpoint", r.from.Location)
	}
}
