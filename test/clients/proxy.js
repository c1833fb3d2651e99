// Passes connections on to a server.  Of the replies to statements that match
// `losing`, it loses one in `every`, with its connection, once the server has
// sent all of it.  With `silently`, that connection stays open and says no more.

const net = require('node:net');

const { directory, nodes: [[{ host, port }]], losing, every, silently } = JSON.parse(process.argv[3]);
const READY_FOR_QUERY = Buffer.from('Z\0\0\0\x05');
let statements = 0;

net.createServer((client) => {
  const server = net.connect(`${host}/.s.PGSQL.${port}`);
  let isLosing = false;
  let tail = Buffer.alloc(0); // a reply's last message may come in two parts
  for (const [socket, other] of [[client, server], [server, client]]) {
    socket.on('error', () => {}).on('close', () => other.destroy());
  }
  client.on('data', (data) => {
    isLosing ||= new RegExp(losing).test(data) && ++statements % every === 0;
    server.write(data);
  });
  server.on('data', (data) => {
    tail = Buffer.concat([tail, data.subarray(-6)]).subarray(-6);
    if (!isLosing) {
      client.write(data);
    } else if (tail.subarray(0, -1).equals(READY_FOR_QUERY)) {
      console.log('{"kind": "lost"}');
      if (!silently) server.destroy();
    }
  });
}).listen(`${directory}/.s.PGSQL.${port}`, () => console.log('{"kind": "ready"}'));
