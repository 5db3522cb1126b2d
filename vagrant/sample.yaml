# Three pods that answer each line with their name and the client's address:
#   nc ADDRESS 7000
apiVersion: v1
kind: Service
metadata: {name: sample}
spec:
  type: LoadBalancer
  loadBalancerClass: headroom.internal/xdp
  selector: {app: sample}
  ports: [{name: talk, port: 7000, targetPort: talk}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sample}
spec:
  replicas: 3
  selector: {matchLabels: {app: sample}}
  template:
    metadata: {labels: {app: sample}}
    spec:
      terminationGracePeriodSeconds: 600
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector: {matchLabels: {app: sample}}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: sample
          image: localhost/headroom:0.1.0  # only for its Python
          ports: [{name: talk, containerPort: 8000}]
          readinessProbe: {tcpSocket: {port: talk}, periodSeconds: 1, timeoutSeconds: 5}
          resources:
            requests: {cpu: 20m}
            limits: {cpu: 200m, memory: 128Mi}
          command:
            - python3
            - -c
            - |
              import signal, socket, socketserver, sys

              class Talk(socketserver.StreamRequestHandler):
                  def handle(self):
                      name, (address, port) = socket.gethostname(), self.client_address
                      for _ in self.rfile:
                          self.wfile.write(f"{name} {address} {port} 8000\n".encode())

              class Server(socketserver.ThreadingTCPServer):
                  request_queue_size = 128

              # Leaving the `with` block waits for the open sessions.
              signal.signal(signal.SIGTERM, lambda *_: sys.exit())
              with Server(("", 8000), Talk) as server:
                  server.serve_forever()
