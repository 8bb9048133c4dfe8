// Classifies digits with an exported model. docs/mobile.md says how to build it.

import Burnish
import Foundation

let classes = 10
let headerBytes = 16

func fail(_ message: String, status: Int32 = 1) -> Never {
    FileHandle.standardError.write(Data("digits: \(message)\n".utf8))
    exit(status)
}

/// Reads MNIST's format, IDX: 8 for unsigned bytes, the rank, three big-endian sizes, the pixels.
func readImages(_ path: String) -> (shape: [Int], pixels: [UInt8]) {
    guard let data = FileManager.default.contents(atPath: path) else { fail("cannot read \(path)") }
    guard data.count > headerBytes, data.starts(with: [0, 0, 8, 3]) else {
        fail("cannot read \(path): it is not an IDX file of images")
    }
    let shape = [4, 8, 12].map { start in data[start..<start + 4].reduce(0) { $0 << 8 | Int($1) } }
    guard shape.reduce(1.0, { $0 * Double($1) }) == Double(data.count - headerBytes) else {
        fail("cannot read \(path): it has a wrong size")
    }
    return (shape, Array(data[headerBytes...]))
}

/// Prints a line for each image: the digit, and then its ten scores.
func classify(_ path: String, images: String, batch: Int) throws {
    let classifier = try Program(path: path)
    guard classifier.outputs.count == 1, classifier.outputs[0].shape.dropFirst() == [classes] else {
        fail("expected \(path) to give ten scores for each image")
    }
    let (shape, pixels) = readImages(images)
    let area = shape[1] * shape[2]
    for first in stride(from: 0, to: shape[0], by: batch) {
        let size = min(batch, shape[0] - first)
        let rows = Array(pixels[first * area..<(first + size) * area])
        let input = try Tensor(rows, shape: [size, shape[1], shape[2]])
        let scores = try classifier.run([input])[0].elements(Float.self)
        for start in stride(from: 0, to: scores.count, by: classes) {
            let row = Array(scores[start..<start + classes])
            let best = row.indices.reduce(0) { row[$1] > row[$0] ? $1 : $0 }
            print(best, row.map { String(format: "%.6f", $0) }.joined(separator: " "))
        }
    }
}

let arguments = CommandLine.arguments
guard arguments.count == 3 || arguments.count == 4 else {
    fail("usage: digits CLASSIFIER IMAGES [BATCH]", status: 2)
}
guard let batch = arguments.count == 4 ? Int(arguments[3]) : 32, batch > 0 else {
    fail("expected a batch size, got \"\(arguments[3])\"")
}
do {
    try classify(arguments[1], images: arguments[2], batch: batch)
} catch {
    fail("\(error)")
}
