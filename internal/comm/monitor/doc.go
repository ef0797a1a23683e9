// Package monitor tells the ranks of a group what has become of each other, which gloo and NCCL do
// not: who has arrived, who has died or left, who is out of reach, and what each is doing.
//
// Every member holds a [Link] to a [Hub] in the first member's process. Nothing is sent while all
// is well. A process that ends closes its connection, a cut network fails TCP's keep-alive probes,
// and a stopped process, whose kernel still answers those, is found by asking.
package monitor
