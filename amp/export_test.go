package amp

// AsOnAGPU makes s leave the overflow flag to the fused kernel, as it does on every other device.
func (s *GradScaler) AsOnAGPU() { s.onHost = false }
