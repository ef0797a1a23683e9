package pipeline

// candidate is a merge's rank in the upper half and its position in the lower, so the least is the next.
type candidate uint64

// queue is a binary heap. That of container/heap would allocate for each item.
type queue []candidate

func (q *queue) push(c candidate) {
	heap := *q
	i := len(heap)
	heap = append(heap, c)
	for ; i > 0 && heap[(i-1)/2] > c; i = (i - 1) / 2 {
		heap[i] = heap[(i-1)/2]
	}
	heap[i] = c
	*q = heap
}

func (q *queue) pop() candidate {
	heap := *q
	size := len(heap) - 1
	least, last := heap[0], heap[size]
	i := 0
	for child := 1; child < size; child = 2*i + 1 {
		if child+1 < size && heap[child+1] < heap[child] {
			child++
		}
		if last <= heap[child] {
			break
		}
		heap[i] = heap[child]
		i = child
	}
	heap[i] = last
	*q = heap[:size]
	return least
}
