package chat

// A template is a program from a stranger, so everything that it can use up has a limit.
const (
	maxSource    = 1 << 20 // bytes of a template
	maxTagTokens = 2000
	maxDepth     = 200     // of tags, expressions, macro calls and values
	maxRange     = 100_000 // as in Jinja's sandbox

	valueBytes   = 48  // what an item of a list costs, roughly
	entryBytes   = 512 // what a dict, or an entry in one of the renderer's maps, costs at most
	bytesPerStep = 16  // of text that is read
)

// A budget is what one call of a Template's method may still use. Bytes are never given back.
type budget struct{ steps, bytes int }

var fullBudget = budget{steps: 50_000_000, bytes: 512 << 20}

func (b *budget) spend(steps int) {
	b.steps -= steps
	if b.steps < 0 {
		fail("it takes more than %d steps: check the template's loops, or shorten the conversation", fullBudget.steps)
	}
}

// check fails if the budget ran out in something whose error was put aside.
func (b *budget) check() {
	b.spend(0)
	b.allocate(0, 1)
}

func (b *budget) read(s string) { b.spend(1 + len(s)/bytesPerStep) }

// allocate is called before count things of a size are made.
func (b *budget) allocate(count, size int) {
	if size > 0 && count > b.bytes/size {
		b.bytes = -1
		fail("it makes more than %d MiB of text and lists: check the template's loops, or shorten the conversation", fullBudget.bytes>>20)
	}
	b.bytes -= count * size
}

// descend is called for each value that a recursive function visits.
func (b *budget) descend(depth int) {
	b.spend(1)
	if depth > maxDepth {
		fail("a value or a macro is nested more than %d deep", maxDepth)
	}
}
