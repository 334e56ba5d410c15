#include "service/server/tls.h"

#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/text.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "openssl/ssl.h"

namespace attnprep::service {
namespace {

constexpr unsigned kRereadSeconds = 2;

absl::Status CheckPem(std::string_view flag, const std::string& path) {
  if (path.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--%s is missing: --tcp_address needs --tls_cert, --tls_key and --tls_client_ca, or else "
        "--insecure_tcp",
        flag));
  }
  const absl::StatusOr<std::string> pem = ReadFile(path, MiB(4));
  ABSL_RETURN_IF_ERROR(Prefixed(absl::StrFormat("--%s: ", flag), pem.status()));
  if (pem->find("-----BEGIN ") != std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("--%s: %s is not PEM", flag, Quoted(path)));
}

// gRPC would listen with any files, and then fail every handshake.
absl::Status CheckUsable(const Options& options) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> tls(SSL_CTX_new(TLS_server_method()),
                                                              SSL_CTX_free);
  // The default asks the terminal for a password.
  SSL_CTX_set_default_passwd_cb(tls.get(), [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(tls.get(), options.tls_cert.c_str()) != 1 ||
      SSL_CTX_use_PrivateKey_file(tls.get(), options.tls_key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(tls.get()) != 1) {
    return absl::InvalidArgumentError("--tls_key must be the unencrypted key of --tls_cert");
  }
  if (SSL_CTX_load_verify_file(tls.get(), options.tls_client_ca.c_str()) != 1) {
    return absl::InvalidArgumentError("--tls_client_ca holds no certificate");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MutualTls(const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckPem("tls_cert", options.tls_cert));
  ABSL_RETURN_IF_ERROR(CheckPem("tls_key", options.tls_key));
  ABSL_RETURN_IF_ERROR(CheckPem("tls_client_ca", options.tls_client_ca));
  ABSL_RETURN_IF_ERROR(CheckUsable(options));
  const auto files = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      options.tls_key, options.tls_cert, options.tls_client_ca, kRereadSeconds);
  auto tls = grpc::experimental::TlsServerCredentialsOptions::Create(files);
  ABSL_RETURN_IF_ERROR(tls.status());
  tls->set_root_certificate_provider(files);
  tls->set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  return grpc::experimental::TlsServerCredentials(*tls);
}

}  // namespace attnprep::service
