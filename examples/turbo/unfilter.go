package turbo

// unfilter adds to each byte of a PNG's row the prediction that the encoder took off. It fails for an unknown filter.
func unfilter(filter byte, row, above []byte, channels int) bool {
	const none, sub, up, average, paeth = 0, 1, 2, 3, 4
	above = above[:len(row)]
	switch filter {
	case none:
	case sub:
		for i := channels; i < len(row); i++ {
			row[i] += row[i-channels]
		}
	case up:
		for i := range row {
			row[i] += above[i]
		}
	case average:
		for i := range channels {
			row[i] += above[i] / 2
		}
		for i := channels; i < len(row); i++ {
			row[i] += byte((int(row[i-channels]) + int(above[i])) / 2)
		}
	case paeth:
		for i := range channels {
			row[i] += above[i]
		}
		for i := channels; i < len(row); i++ {
			row[i] += byte(nearest(int(row[i-channels]), int(above[i]), int(above[i-channels])))
		}
	default:
		return false
	}
	return true
}

// nearest is Paeth's predictor: the neighbour that is closest to left + up - corner, and the first of equals. Each
// candidate is one number, of its distance, its place and its value, so that no branch depends on the picture.
func nearest(left, up, corner int) int {
	across, down := up-corner, left-corner
	return min(abs(across)<<10|left, abs(down)<<10|1<<8|up, abs(across+down)<<10|2<<8|corner) & 0xff
}

func abs(x int) int { return max(x, -x) }
