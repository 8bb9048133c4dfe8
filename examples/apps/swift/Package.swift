// swift-tools-version:5.9
// docs/mobile.md says how to point the compiler at the C library.
import PackageDescription

let package = Package(
    name: "Burnish",
    platforms: [.iOS(.v13), .macOS(.v11)],
    products: [.library(name: "Burnish", targets: ["Burnish"])],
    targets: [
        .systemLibrary(name: "CBurnish"),
        .target(name: "Burnish", dependencies: ["CBurnish"]),
        .executableTarget(name: "digits", dependencies: ["Burnish"]),
    ]
)
